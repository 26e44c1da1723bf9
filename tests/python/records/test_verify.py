"""`freebench verify` on the CPU. tests/accelerator has it on a device with wrong kernels."""

import contextlib
import csv
import json
import os
from pathlib import Path

import freebench
import pytest
import safetensors.torch
import torch
from freebench._cli import main
from helpers import command

SCRIPT = """
import os, torch

@torch.library.custom_op("mine::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    if os.path.exists("crash") and x.dtype == torch.float64:
        os._exit(9)
    return x * (0.5 if x.dtype == torch.float64 else float(os.environ.get("HALF", 0.5)))

halve.register_autograd(lambda context, dy: dy / 2)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.3), torch.nn.LayerNorm(8))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1000):
    print("step", step)
    halve(model(torch.randn(64, 8))).square().mean().backward()
    optimizer.step()
"""


def tensor(*shape, dtype="float32", **fields):
    return {"type": "torch.Tensor", "dtype": f"torch.{dtype}", "shape": shape, "Max": 2, "Min": -1} | fields


def text(value):
    return {"type": "str", "value": value}


def dump(calls, **head):
    data = {f"{name}.forward": {"input_args": arguments, "input_kwargs": {}} for name, arguments in calls.items()}
    Path("dump.json").write_text(json.dumps({**head, "data": data}))


def table(kind="result", folder="freebench-verification"):
    with max(Path(folder).glob(f"accuracy_checking_{kind}_*.csv")).open(encoding="utf-8-sig") as stream:
        return {row[0]: row[1:] for row in csv.reader(stream)}


@pytest.fixture
def verify(capsys):
    def run(*arguments):
        with contextlib.suppress(SystemExit):
            main(["verify", "--json", *arguments])
        document = json.loads(capsys.readouterr().out)
        return document["status"], document["result"]

    return run


@pytest.mark.parametrize("record", ["statistics", "tensors"])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
def test_a_healthy_transformer_passes(verify, record, autocast):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, activation="gelu", batch_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(50, 32), layer, torch.nn.Linear(32, 50))
    optimizer, tokens = torch.optim.AdamW(model.parameters(), foreach=True), torch.randint(50, (4, 12))
    with freebench.watch(model, handler="record", record=record, quiet=True):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
    status, result = verify("freebench-out")
    assert (status, result["calls"]) == (0, [])
    assert (result["with_drawn_inputs"] > 0) == (record == "statistics")
    rows = table()
    assert rows["aten.scaled_dot_product_attention.0"][:2] == rows["aten.linear.1"][:2] == ["pass", "pass"]
    assert rows["aten._foreach_addcdiv_.0"][:2] == ["pass", ""]
    assert table("details")["aten.linear.1.forward.output.0"][:2] == ["torch.float64", str(autocast or torch.float32)]


@pytest.mark.release
@pytest.mark.parametrize(
    ("half", "status", "verdict"), [("0.5", 0, "pass"), ("0.5002", 0, "warning"), ("0.51", 3, "error")]
)
def test_a_script_is_stopped_after_its_step_and_its_own_kernel_is_judged(half, status, verdict):
    Path("train.py").write_text(SCRIPT)
    done = command("verify", "--save-inputs", "train.py", env=os.environ | {"HALF": half})
    assert (done.returncode, done.stdout) == (status, "step 0\n")
    rows = table()
    assert rows.pop("mine.halve.0")[:2] == [verdict, "pass"]
    assert rows["aten.dropout.0"][:2] == ["pass", "pass"]
    assert {each[0] for each in rows.values()} == {"Forward Test Success", "pass", "SKIP"}
    assert ("mine.halve.0, train.py:15: forward: relative error" in done.stderr) == (verdict != "pass")
    saved = [safetensors.torch.load_file(each) for each in Path("freebench-verification").rglob("*.safetensors")]
    assert [each["input.0"].shape for each in saved] == [(64, 8)] * (verdict == "error")


@pytest.mark.release
def test_it_resumes_and_gets_past_a_call_that_kills_it():
    Path("train.py").write_text(SCRIPT)
    Path("crash").touch()
    runs = [command("verify", "train.py") for _ in range(3)]
    assert [each.returncode for each in runs] == [9, 9, 3]
    assert "resumed after" in runs[2].stderr
    assert table()["mine.halve.0"] == ["error", "", "forward: the process died in it, twice"]
    assert table()["aten.square.0"][0] == "pass"
    assert Path("freebench-verification/verification.jsonl").read_text().count('"call": "aten.linear.0"') == 1


def test_a_call_that_rounding_alone_would_move_as_far_passes(verify):
    nearly_singular = torch.randn(8, 4) @ torch.randn(4, 8) + 1e-5 * torch.randn(8, 8)
    with freebench.watch(handler="record", record="tensors", quiet=True):
        torch.linalg.inv(nearly_singular)
    assert verify("freebench-out")[0] == 0
    assert "one rounding of the inputs moves the reference" in table()["aten.linalg_inv.0"][2]


def test_the_details_are_msprobes_measures(verify):
    x = torch.rand(500).add(1).half()
    with freebench.watch(handler="record", record="tensors", quiet=True):
        y = x.exp()
    verify("freebench-out")
    rows = table("details")
    row = dict(zip(rows["API Name"], rows["aten.exp.0.forward.output.0"], strict=True))
    gap = (y.double() - x.double().exp()).abs()
    expected = {
        "余弦相似度": torch.cosine_similarity(y.double(), x.double().exp(), 0),
        "最大绝对误差": gap.max(),
        "双万指标": (gap / x.double().exp() < 1e-4).double().mean(),
        "均方根误差": gap.square().mean().sqrt(),
        "ULP误差最大值": (gap / (y.nextafter(2 * y) - y)).max(),
    }
    assert {name: float(row[name]) for name in expected} == pytest.approx({k: v.item() for k, v in expected.items()})


def test_msprobes_command_config_and_arguments_work():
    whole = {"type": "slice", "value": [None, None, None]}
    dump(
        {
            "Functional.softmax.0": [tensor(4, 8, dtype="float16"), {"type": "int", "value": -1}],
            "Tensor.__rsub__.0": [tensor(4), {"type": "float64", "value": 1}],
            "Tensor.__getitem__.0": [tensor(4, 8), [whole, None, {"type": "ellipsis", "value": "..."}]],
            "Tensor.to.0": [tensor(4), text("npu:3"), {"type": "torch.dtype", "value": "torch.bfloat16"}],
            "Tensor.view.0": [tensor(4, 2), {"type": "torch.Size", "value": [8]}],
            "Torch.linalg_norm.0": [tensor(4, 4)],
            "Functional.embedding.0": [tensor(9, dtype="int64", Max=4, Min=0), tensor(5, 3)],
            "Torch.tanh.0": [tensor(4)],
        }
    )
    Path("config.json").write_text('{"task": "run_ut", "run_ut": {"white_list": [], "black_list": ["tanh"]}}')
    for spelling in (["-f", "pytorch", "run_ut"], ["acc_check"], ["multi_run_ut", "-n", "4"]):
        main([*spelling, "-api_info", "dump.json", "-o", spelling[-1], "-d", "0", "-f", "-config", "config.json"])
        assert [each[0] for each in table(folder=spelling[-1]).values()][1:] == ["pass"] * 7


def test_a_dump_calls_only_known_operators(verify):
    Path("dump_tensor_data").mkdir()
    torch.save(os.getcwd, "dump_tensor_data/object.pt")
    sizes = {"type": "int", "value": 9}
    dump(
        {
            "Torch.save.0": [tensor(2), text("written")],
            "aten.save.0": [tensor(2), text("written")],
            "Torch.from_file.0": [text("written"), {"type": "bool", "value": True}, sizes],
            "os.mkdir.0": [text("written")],
            "Tensor.__class__.0": [tensor(2)],
            "Functional.torch.0": [],
            "Distributed.all_reduce.0": [tensor(2)],
            "Torch.neg.0": [tensor(2, data_name="object.pt")],
            "Torch.neg.1": [tensor(2, data_name="../dump.json")],
            "Torch.neg.2": [tensor(10**6, 10**6)],
            "Torch.neg.3": 7,
            "=1+1.neg.4": [tensor(2)],
        }
    )
    status, result = verify("dump.json")
    assert (status, result["counts"]["SKIP"]) == (4, 12)
    assert not Path("written").exists()
    assert "'=1+1.neg.4" in table()


@pytest.mark.parametrize(
    ("head", "arguments", "message"),
    [
        ({"framework": "mindspore"}, [], "use `freebench compare`"),
        ({"task": "structure"}, [], "only shapes"),
        ({}, ["--device", "gpu"], "device: cannot use 'gpu'"),
        ({}, ["--steps", "1"], "it is for a script"),
    ],
)
def test_what_cannot_be_verified_is_refused_with_a_way_out(verify, head, arguments, message):
    dump({"Torch.neg.0": [tensor(2)]}, **head)
    status, result = verify("dump.json", *arguments)
    assert status == 2
    assert message in result["error"]


CANCELLING = """
import os, torch

@torch.library.custom_op("mine::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean()

def backward(context, dy):
    return dy - dy.mean() * (1 if dy.dtype == torch.float64 else {share})

centre.register_autograd(backward)
torch.manual_seed(0)
for dtype in (torch.float32, torch.bfloat16):
    x = torch.randn(16, 5, 5, dtype=dtype, requires_grad=True)
    (x.softmax(-1) + torch.nn.functional.instance_norm(x) + centre(x)).sum().backward()
torch.linalg.eigh(torch.randn(64, 5, 5, requires_grad=True)).eigenvectors.sum().backward()
torch.nn.EmbeddingBag(10, 5, mode="sum").requires_grad_(False)(torch.randint(10, [5, 5]))
"""


@pytest.mark.parametrize(("share", "failing"), [(1, set()), (0.8, {"mine.centre.0", "mine.centre.1"})])
def test_a_gradient_of_zero_and_an_arbitrary_sign_fail_only_if_they_are_wrong(share, failing):
    Path("train.py").write_text(CANCELLING.format(share=share))
    assert command("verify", "train.py").returncode == (3 if failing else 0)
    assert {call for call, row in table().items() if "error" in row[:2]} == failing


def test_a_gradient_that_vanishes_within_its_formula_passes(verify):
    x = torch.full((64,), 4.0).bfloat16().requires_grad_()
    with freebench.watch(handler="record", record="tensors", quiet=True):
        x.tanh().backward(torch.ones_like(x))
    assert not x.grad.any()  # the saved result is 1
    assert verify("freebench-out")[0] == 0
