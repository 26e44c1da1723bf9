import csv
import json
from pathlib import Path

import freebench
import pytest
import torch
from freebench import compat
from freebench.compat import GradComparator, PrecisionDebugger
from helpers import command, python, read_report
from torch import nn
from torch.nn import functional

SAMPLES = Path(__file__).with_name("samples")
SCRIPT = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 2)).bfloat16()
optimizer = torch.optim.SGD(model.parameters())
model(torch.randn(3, 4).bfloat16()).backward(torch.ones(3, 2).bfloat16())
optimizer.step()
"""


@pytest.fixture(autouse=True)
def _finished():
    yield
    compat._finish()


def config(step=(), task="free_benchmark", **section):
    Path("config.json").write_text(json.dumps({"task": task, "dump_path": "dump", "step": step, task: section}))
    return "config.json"


def rows(step=0):
    file = Path(f"dump/step{step}/rank/free_benchmark.csv")
    return list(csv.DictReader(file.read_text().splitlines())) if file.exists() else []


def spelt_in_many_ways(x, linear):
    scale = 3.0
    y = 2 * x + x * scale
    y = torch.matmul(scale * y, x) @ x
    y += x
    y = linear(1 - y / 3)
    functional.normalize(functional.normalize(y.abs()))


def flagged_names(**section):
    x, linear = torch.rand(4, 4) + 1, nn.Linear(4, 4)
    PrecisionDebugger(config(pert_mode="change_value", **section)).start()
    spelt_in_many_ways(x, linear)
    PrecisionDebugger.stop()
    return list(dict.fromkeys(row["api_name"].removesuffix(".forward") for row in rows()))


def test_calls_have_msprobes_names_and_counts():
    assert flagged_names() == [
        "Tensor.__rmul__.0",
        "Tensor.__mul__.0",
        "Tensor.__add__.0",
        "Tensor.__rmul__.1",
        "Torch.matmul.0",
        "Tensor.__matmul__.0",
        "Tensor.__iadd__.0",
        "Tensor.__truediv__.0",
        "Tensor.__rsub__.0",
        "Functional.linear.0",
        "Tensor.abs.0",
        "Functional.normalize.0",
        "Functional.normalize.1",
    ]


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ({"list": ["Tensor.__add__"]}, ["Tensor.__add__.0"]),
        ({"list": ["matmul"]}, ["Torch.matmul.0", "Tensor.__matmul__.0"]),
        ({"scope": ["Torch.matmul.0.forward", "Tensor.__rmul__.1.forward"]}, ["Tensor.__rmul__.1", "Torch.matmul.0"]),
    ],
)
def test_filters_in_msprobes_spelling_select_the_same_calls(section, expected):
    assert flagged_names(**section) == expected


def test_only_the_chosen_steps_between_start_and_stop_are_checked():
    x = torch.randn(8).bfloat16().requires_grad_()
    for step in range(5, 9):
        debugger = PrecisionDebugger(config(["6-7"], pert_mode="bit_noise", fuzz_stage="backward"))
        if step == 5:
            debugger.set_init_step(step)
        debugger.start()
        x.pow(3).backward(x.detach())
        debugger.stop()
        x.pow(3).backward(x.detach())
        debugger.step()
    names = [[row["api_name"] for row in rows(step)] for step in range(5, 9)]
    assert names == [[], ["Tensor.pow.0.backward"], ["Tensor.pow.0.backward"], []]


def test_a_config_saved_on_windows_with_quoted_values_means_the_same():
    text = '{\r\n\t"task": "free_benchmark",\r\n\t"dump_path": "dump",\r\n\t"rank": ["0"],\r\n\t"statistics": {},\r\n'
    text += '\t"free_benchmark": {"if_preheat": "true", "preheat_step": "3", "pert_mode": "bit_noise"}\r\n}'
    Path("config.json").write_text(text, encoding="utf-8-sig", newline="")
    PrecisionDebugger("config.json").start()
    torch.ones(2).neg()
    compat._finish()
    assert json.loads(Path("dump/report.json").read_text())["limits"][0]["api"] == "aten.neg"


@pytest.mark.parametrize(
    ("section", "reason"),
    [
        ({"handler_type": "fix", "pert_mode": "add_noise"}, "no better than the first"),
        ({"handler_type": "fix", "if_preheat": True}, "no limit to learn"),
        ({"handler_type": "fix", "fuzz_stage": "backward"}, "nothing to substitute"),
        ({"fuzz_device": "cpu"}, "goes with pert_mode 'to_cpu'"),
        ({"scope": ["a"], "list": ["b"]}, "do not go together"),
        ({"pert_mod": "to_cpu"}, "line 1: pert_mod: .*did you mean 'pert_mode'"),
        ({"max_sample": 0}, "above 0, got 0"),
        ({"task": "diff_check"}, "does not run 'diff_check'"),
    ],
)
def test_what_cannot_work_is_refused_with_its_reason(section, reason):
    with pytest.raises(ValueError, match=reason):
        PrecisionDebugger(config(**section))


def test_a_mistyped_filter_warns():
    with pytest.warns(freebench.FreebenchWarning, match="nearest that ran is 'Torch.matmul'"):
        [flagged_names(list=["Torch.matmull"]), compat._finish()]


def test_grad_probe_and_its_comparison_write_msprobes_files(capsys):
    model = nn.Linear(2, 1)
    for dump in ("a", "b"):
        PrecisionDebugger(config(task="grad_probe"), dump_path=dump).monitor(model)
        model(torch.ones(2)).backward()
        torch.optim.SGD(model.parameters()).step()
    GradComparator.compare_distributed("a", "b", "out")
    assert sorted(file.name for file in Path("out/rank0").rglob("[!.]*.*")) == [
        "bias_similarities.png",
        "similarities.csv",
        "summary_similarities.png",
        "weight_similarities.png",
    ]
    assert "rank 0: no step is suspect" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["free_benchmark", "grad_probe"])
def test_msprobes_samples_run_unchanged_and_give_the_same_files(task):
    Path("train.py").write_text(SCRIPT)
    assert command("run", "--config", SAMPLES / task / "config.json", "train.py").returncode == 0
    expected = [file for file in (SAMPLES / task / "dump").rglob("*") if file.is_file()]
    assert expected
    for file in expected:
        ours = file.relative_to(SAMPLES / task)
        assert ours.read_bytes().splitlines()[0] == file.read_bytes().splitlines()[0]


def test_seed_all_repeats_and_removes_dropout():
    done = python(
        "-c",
        """if True:
        import random, numpy, torch, freebench
        from freebench.compat import seed_all
        def draws():
            seed_all(7)
            return random.random(), numpy.random.rand(), torch.rand(1).item()
        assert draws() == draws()
        x = torch.randn(1, 6, 8)
        layer = torch.nn.TransformerEncoderLayer(8, 2, dropout=0.5)
        assert not torch.equal(layer(x), layer(x))
        seed_all(rm_dropout=True)
        with freebench.watch():
            assert torch.equal(torch.nn.Dropout2d(0.9)(x[None]), x[None])
        assert torch.equal(layer(x), layer(x))
        """,
    )
    assert done.returncode == 0, done.stderr


def test_the_debugger_sees_compiled_code(compiler):
    config = {"task": "free_benchmark", "dump_path": "dump", "free_benchmark": {}}
    Path("config.json").write_text(json.dumps(config))
    debugger, square = PrecisionDebugger("config.json"), torch.compile(lambda x: (x * x).sin())
    debugger.start()
    square(torch.rand(8, dtype=torch.bfloat16))
    debugger.stop()
    debugger.step()
    debugger._finish()
    assert any(each["api"].startswith("compiled.") and each["checked"] for each in read_report("dump")["apis"])
