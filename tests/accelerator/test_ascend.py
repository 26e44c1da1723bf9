"""The references of torch_npu's operators, on stand-ins for them."""

import json
from pathlib import Path

import freebench
import pytest
import torch
from ascend import BACKWARDS, FORMULAS, as_reference, cases, fault, npu
from freebench._cli import main
from torch.utils._pytree import tree_leaves, tree_map_only

CASES = cases()


def on(device, dtype, values):
    return tree_map_only(torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None), values)


def call_all(device, dtype):
    calls = [(getattr(npu, name), *on(device, dtype, call)) for name, *call in CASES.values()]
    return [function(*arguments, **keywords) for function, arguments, keywords in calls]


@pytest.mark.parametrize("title", CASES)
def test_a_reference_computes_the_formula(title):
    name, arguments, keywords = CASES[title]
    expected = tree_leaves(FORMULAS[name](*arguments, **keywords))
    torch.testing.assert_close(as_reference(getattr(npu, name), *arguments, **keywords), expected)


@pytest.mark.parametrize("title", [title for title, (name, *_) in CASES.items() if name in BACKWARDS])
def test_a_backward_reference_is_the_slope_of_forward(title):
    name, arguments, keywords = CASES[title]
    results = as_reference(getattr(npu, name), *arguments, **keywords)
    cotangent = torch.randn_like(results[0])
    gradients = as_reference(BACKWARDS[name], cotangent, results, *arguments, **keywords)
    assert gradients
    for index, gradient in enumerate(gradients):
        step = 1e-6 * torch.randn_like(arguments[index])
        above, below = (
            FORMULAS[name](*arguments[:index], arguments[index] + each, *arguments[index + 1 :], **keywords)
            for each in (step, -step)
        )
        slope = ((tree_leaves(above)[0] - tree_leaves(below)[0]) * cotangent).sum() / 2
        assert (gradient * step).sum().item() == pytest.approx(slope.item(), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_shadow_checks_each_and_is_quiet(sim, dtype):
    with freebench.watch(ops="npu.*") as run:
        _kept = call_all(sim.PLAIN, dtype)
    assert (run.coverage.checked, run.findings) == (len(CASES), [])


@pytest.mark.parametrize("name", ["npu_rms_norm", "npu_fusion_attention", "npu_apply_adam_w"])
def test_the_shadow_names_a_wrong_kernel(sim, name):
    with fault(name, lambda y: y * 1.1), freebench.watch(ops="npu.*") as run:
        _kept = call_all(sim.PLAIN, torch.float32)
    assert {each.api.split(".")[1] for each in run.findings} == {name}


def apis_by_status(capsys, source, device):
    try:
        main(["verify", source, "--device", device, "--json"])
    except SystemExit as ending:
        assert ending.code == 3  # noqa: PT017
    found = {}
    for each in json.loads(capsys.readouterr().out)["result"]["apis"]:
        found.setdefault(each["status"], set()).add(each["api"])
    return found


@pytest.mark.parametrize("record", ["statistics", "tensors"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_verify_fails_a_wrong_kernel_and_only_it(sim, capsys, record, dtype):
    with freebench.watch(handler="record", record=record, quiet=True):
        call_all(sim.PLAIN, dtype)
    assert apis_by_status(capsys, "freebench-out", sim.PLAIN).keys() == {"pass"}
    with fault("npu_rotary_mul", lambda y: y.index_fill(-1, torch.tensor([7]), 0)):
        found = apis_by_status(capsys, "freebench-out", sim.PLAIN)
    assert (found.keys(), found["error"]) == ({"pass", "error"}, {"npu.npu_rotary_mul"})


def test_verify_fails_a_wrong_backward_kernel(sim, capsys):
    model = torch.nn.Linear(8, 16).to(sim.PLAIN)
    with freebench.watch(handler="record", quiet=True):
        npu.npu_swiglu(model(torch.randn(4, 8).to(sim.PLAIN))).square().sum().backward()
    assert "error" not in apis_by_status(capsys, "freebench-out", sim.PLAIN)
    with fault("npu_swiglu_backward", lambda y: y * 1.01):
        assert apis_by_status(capsys, "freebench-out", sim.PLAIN)["error"] == {
            "npu.npu_swiglu",
            "npu.npu_swiglu_backward",
        }
    table = max(Path("freebench-verification").glob("*result*")).read_text()
    assert 'npu.npu_swiglu.0,pass,error,"backward: relative error 0.01' in table


def test_msprobes_spellings_are_known(sim, capsys):
    def tensor(*shape, least=-2):
        return {"type": "torch.Tensor", "dtype": "torch.float16", "shape": shape, "Max": 2, "Min": least}

    def plain(*values):
        return [None if each is None else {"type": type(each).__name__, "value": each} for each in values]

    numbers = plain(0.5, 0.7, 0.1, 0.2, 0.9, 0.99, 1e-8)
    mask = {"type": "torch.Tensor", "dtype": "torch.bool", "shape": [6, 6], "Max": True, "Min": False}
    data = {
        "NPU.npu_apply_adam_w.0.forward": {
            "input_args": [*numbers, tensor(9), *plain(None, False, False)],
            "input_kwargs": {"out": [tensor(9), tensor(9), tensor(9, least=0)]},
        },
        "NPU.gpu_fusion_attention.0.forward": {
            "input_args": [*[tensor(2, 6, 16)] * 3, *plain(2, "BSH")],
            "input_kwargs": {"atten_mask": mask},
        },
    }
    Path("dump.json").write_text(json.dumps({"data": data}))
    assert apis_by_status(capsys, "dump.json", sim.PLAIN) == {
        "pass": {"NPU.npu_apply_adam_w", "NPU.gpu_fusion_attention"}
    }
