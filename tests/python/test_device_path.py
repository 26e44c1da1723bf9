"""The path for accelerators, forced on the CPU: after the first step, measurements are read when a step ends."""

import json
import os

import pytest
from helpers import ROOT, python

PROGRAM = """
import json, freebench, models, torch
from helpers import assert_same_bits

def overflow(x, bad):
    return (x * (300 if bad else 1)).half().square().float().mean()

def rounding(x, bad):
    positions = torch.arange(4000.0)
    return (positions.bfloat16().float() if bad else positions).cos()

def cancellation(x, bad):
    y = x + (3000 if bad else 0)
    return y.square().mean(-1) - y.mean(-1).square()

def masked(x, bad, mask=torch.full((64, 64), -torch.inf).triu(1)):
    return (x + mask).softmax(-1) * x.gt(0)

def numpy_write(x, bad):
    y = x.half().exp()
    y.numpy()[3] = 7
    return y * 2

def run(function, faulty, **options):
    x = torch.randn(64, 64)
    with freebench.watch(quiet=True, **options) as run:
        for step in range(6):
            kept = function(x, step in faulty)
            run.step()
    assert not run.coverage.failed
    return [[each.kind, each.api.split(".")[1], each.step, each.count] for each in run.findings]

torch.manual_seed(0)
torch.set_num_threads(1)
found = {f.__name__: run(f, range(2, 6)) for f in (overflow, rounding, cancellation, masked, numpy_write)}
found["once"] = run(overflow, [3])
found["layer"] = run(overflow, range(2, 6), perturb="improve_precision")
for name, precision in [("llama", "autocast"), ("resnet", "scaled float16"), ("gpt2", "bfloat16")]:
    watched, state = models.train(getattr(models, name), precision, 4, lambda model: freebench.watch(model, quiet=True))
    assert_same_bits(state, models.train(getattr(models, name), precision, 4)[1])
    found[name] = [sorted({each.kind for each in watched.findings}), watched.coverage.failed]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    def on(kernels):
        environment = os.environ | {"FREEBENCH_KERNELS": kernels, "PYTHONPATH": str(ROOT / "tests/python")}
        result = python("-c", PROGRAM, env=environment, cwd=tmp_path_factory.mktemp("run"))
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return on("aten"), on("")


def test_it_finds_what_the_host_path_finds(found):
    device, host = found
    assert device == host


def test_a_fault_from_a_later_step_on_is_one_finding_with_its_first_step(found):
    device = found[0]
    assert device["overflow"] == device["layer"] == [["overflow", "square", 2, 4]]
    assert device["once"] == [["overflow", "square", 3, 1]]
    assert [len(device["rounding"]), len(device["cancellation"])] == [1, 1]


def test_healthy_programs_are_quiet(found):
    device = found[0]
    assert device["masked"] == device["numpy_write"] == []
    assert device["llama"] == device["resnet"] == [[], {}]
