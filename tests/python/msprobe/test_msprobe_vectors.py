"""What Huawei's msprobe (mindstudio-probe 8) answered on small inputs."""

import json
import queue
from pathlib import Path

import pytest
import torch
from helpers import same_bits

VECTORS = Path(__file__).with_name("vectors")

received, answers = queue.SimpleQueue(), queue.SimpleQueue()
"""An operator that changes a list is not run again."""


@torch.library.custom_op("vectors::scripted", mutates_args=())
def scripted(x: torch.Tensor) -> torch.Tensor:
    """Shows what a layer did to its input, and returns what the test wants compared."""
    received.put(x.clone())
    return answers.get_nowait().clone()


def drained(items):
    return [items.get() for _ in range(items.qsize())]


def vectors(name):
    return [json.loads(line) for line in (VECTORS / name).read_text().splitlines()]


def tensor(record):
    values = torch.tensor([float(value) for value in record["values"]], dtype=torch.float64)
    return values.to(getattr(torch, record["dtype"])).view(record["shape"])


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        scripted(gradient)
        return gradient


def run_twice(watch, layer, x, first, second, stage="forward"):
    drained(received), drained(answers)
    answers.put(first), answers.put(second)
    with watch(perturb=layer, stage=stage, ops="scripted") as run:
        if stage == "forward":
            scripted(x)
        else:
            InBackward.apply(x.clone().requires_grad_()).backward(x)
    assert run.coverage.failed == {}
    return run


@pytest.mark.parametrize("vector", vectors("layers.jsonl"))
def test_layers(watch, vector):
    x, expected = tensor(vector["input"]), tensor(vector["perturbed"])
    if vector["layer"] == "bit_noise":  # msprobe flips an infinity into a NaN; freebench leaves it
        expected = torch.where(x.isinf(), x, expected)
    run_twice(watch, vector["layer"], x, x, x)
    assert same_bits(drained(received)[-1], expected)


@pytest.mark.parametrize("vector", vectors("ratio.jsonl"))
def test_ratio(watch, vector):
    original, perturbed = tensor(vector["original"]), tensor(vector["perturbed"])
    run = run_twice(watch, "bit_noise", torch.ones(1), original, perturbed, vector["stage"])
    assert (run.findings == []) == vector["consistent"]
    if vector["ratio"] == "symbol_flipping":
        assert "other sign" in run.findings[0].evidence
    else:
        error = run._report()["apis"][0]["worst_error"]
        assert 1 + error == pytest.approx(vector["ratio"], rel=2 * torch.finfo(perturbed.dtype).eps)


@pytest.mark.parametrize("vector", vectors("cpu_comparison.jsonl"))
def test_cpu_comparison(watch, vector):
    run = run_twice(watch, "to_cpu", torch.ones(1), tensor(vector["original"]), tensor(vector["cpu"]))
    assert (run.findings == []) == vector["consistent"]
