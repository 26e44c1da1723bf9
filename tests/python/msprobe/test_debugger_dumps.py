"""msprobe's tasks statistics and tensor, through its own interface and under its own names."""

import json
from pathlib import Path

import pytest
import torch
from freebench import compat
from freebench.compat import PrecisionDebugger, module_dump, module_dump_end
from torch import nn


@pytest.fixture(autouse=True)
def _finished():
    yield
    compat._finish()


def debugger(task="statistics", level="L1", **section):
    section = {"scope": [], "list": [], "data_mode": ["all"]} | section
    config = {"task": task, "dump_path": "./dump", "rank": [], "step": [], "level": level, task: section}
    Path("config.json").write_text(json.dumps(config))
    return PrecisionDebugger("config.json")


def read(name="dump.json", step=0):
    content = json.loads(Path(f"dump/step{step}/rank", name).read_text())
    return content.get("data", content)


def one_pass(watcher):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)), torch.randn(3, 4)
    watcher.start(model)
    model(x).sum().backward()
    watcher.stop()


def test_the_names_and_the_tree_of_level_mix():
    one_pass(debugger(level="mix"))
    operators = ["Functional.linear.0", "Functional.gelu.0", "Functional.linear.1"]
    modules = ["Module.0.Linear", "Module.1.GELU", "Module.2.Linear"]
    expected = {"Torch.ones_like.0.forward": None}
    for stage in ("forward", "backward"):
        expected[f"Tensor.sum.0.{stage}"] = None
        for operator, module in zip(operators, modules, strict=True):
            expected |= {f"{operator}.{stage}": f"{module}.{stage}.0", f"{module}.{stage}.0": None}
    assert expected.items() <= read("construct.json").items()
    assert read().keys() == expected.keys() | {"Module.0.Linear.parameters_grad.0", "Module.2.Linear.parameters_grad.0"}


def test_a_list_chooses_the_tensors_and_each_step_has_its_folder():
    watcher = debugger("tensor", list=["gelu"])
    for _ in range(2):
        one_pass(watcher)
        watcher.step()
    files = {file.name for file in Path("dump/step1/rank/dump_tensor_data").iterdir()}
    assert files == {
        f"Functional.gelu.0.{stage}.{side}.0.pt" for stage in ("forward", "backward") for side in ("input", "output")
    }
    assert read(step=1)["Functional.gelu.0.forward"]["input_kwargs"] == {
        "approximate": {"type": "str", "value": "none"}
    }


def test_scope_data_mode_and_md5():
    scope = ["Functional.gelu.0.forward", "Functional.linear.1.forward"]
    one_pass(debugger(scope=scope, data_mode=["forward", "output"], summary_mode="md5"))
    assert [(name, each["input_args"], len(each["output"][0]["md5"])) for name, each in read().items()] == [
        (name, [], 8) for name in scope
    ]


def test_a_function_of_several_operators_is_one_call():
    watcher, x = debugger(), torch.tensor([[3.0, 4.0]], requires_grad=True)
    watcher.start()
    nn.functional.normalize(x).backward(torch.tensor([[1.0, 0.0]]))
    watcher.stop()
    forward, backward = (read()[f"Functional.normalize.0.{stage}"] for stage in ("forward", "backward"))
    assert [forward["input_args"][0]["Max"], forward["output"][0]["Max"]] == pytest.approx([4, 0.8])
    assert backward["output"][0]["Max"] == pytest.approx(x.grad.max().item())


def test_save_needs_no_start():
    watcher, y = debugger(level="debug"), torch.ones(3, 2, requires_grad=True) * 2
    watcher.save({"y": y, "lr": 0.1}, "head")
    y.sum().backward()
    watcher.step()
    data = read("debug.json")
    assert (data["head.0.debug"]["y"]["Max"], data["head.0.debug"]["lr"]) == (2, {"type": "float", "value": 0.1})
    assert (data["head_grad.0.debug"]["y"]["Max"], data["head_grad.0.debug"]["lr"]) == (1, None)


def test_module_dump_records_one_module_as_a_whole():
    watcher, model, x = debugger(), nn.Sequential(nn.Linear(4, 8), nn.GELU()), torch.ones(4)
    watcher.start()
    module_dump(model, "Mine")
    y = model(x)
    module_dump_end()
    y.sum().backward()
    watcher.stop()
    whole = ["Module.Mine.Sequential.forward.0", "Module.Mine.Sequential.backward.0"]
    assert list(read()) == [
        whole[0],
        "Tensor.sum.0.forward",
        "Torch.ones_like.0.forward",
        "Tensor.sum.0.backward",
        whole[1],
    ]


@pytest.mark.parametrize(("most", "kept"), [(None, 1), (2, 2), (-1, 3)])
def test_overflow_check_keeps_the_first_calls_that_overflow_with_their_tensors(most, kept):
    config = {"task": "overflow_check", "dump_path": "dump", "overflow_check": {"overflow_nums": most}}
    Path("config.json").write_text(json.dumps(config))
    watcher, x = PrecisionDebugger("config.json"), torch.tensor([1.0, 300]).half()
    with pytest.warns(UserWarning, match=r"Tensor.__mul__.1.forward holds a NaN or an infinity in step 1"):
        for step in range(2):
            watcher.start()
            ((x * step) * x).neg().sigmoid().cos()
            watcher.stop()
            watcher.step()
    names = ["Tensor.__mul__.1.forward", "Tensor.neg.0.forward", "Tensor.sigmoid.0.forward"][:kept]
    assert (list(read(step=1)), Path("dump/step0").exists()) == (names, False)
    files = Path("dump/step1/rank/dump_tensor_data")
    assert {each.name.partition(".forward")[0] + ".forward" for each in files.iterdir()} == set(names)
    assert torch.load(files / read(step=1)[names[0]]["input_args"][0]["data_name"]).equal(x)


def test_structure_has_the_tree_and_the_shapes_but_no_values():
    one_pass(debugger("structure", "mix"))
    assert read("construct.json")["Functional.gelu.0.forward"] == "Module.1.GELU.forward.0"
    (output,) = read()["Module.0.Linear.forward.0"]["output"]
    assert (output["shape"], "Max" in output) == ([3, 8], False)


def test_tensor_list_keeps_the_values_of_the_calls_that_it_names():
    one_pass(debugger(tensor_list=["gelu"]))
    (output,) = read()["Functional.gelu.0.forward"]["output"]
    files = {each.name: each for each in Path("dump").rglob("*.pt")}
    assert {name.split(".")[1] for name in files} == {"gelu"}
    assert torch.load(files[output["data_name"]], weights_only=True).max() == output["Max"]


@pytest.mark.parametrize(
    ("task", "level", "reason"),
    [("tensor", "L2", "Ascend's runtime"), ("nan_check", "L1", "overflow_check"), ("diff_check", "L1", "md5")],
)
def test_what_is_refused_has_a_reason_and_a_way_out(task, level, reason):
    with pytest.raises(ValueError, match=reason):
        debugger(task, level)
