"""`run.harm` tells an error that repeats from one that averages out."""

import functools

import freebench
import pytest
import torch
from helpers import command, line_of, read_report
from torch import nn

DICE = torch.Generator()


@torch.library.custom_op("subject::disturb", mutates_args=())
def disturb(gradient: torch.Tensor, noise: float, bias: float) -> torch.Tensor:
    size = gradient.square().mean().sqrt()
    return gradient + size * (noise * torch.randn(gradient.shape, generator=DICE) + bias)


freebench.register_reference("subject::disturb", lambda gradient, *_: gradient.clone())


def noisy(gradient, size):
    return disturb(gradient, size, 0.0)


def biased(gradient, size):
    return disturb(gradient, 0.0, size)  # culprit


def harm_of(noise=0.0, bias=0.0, count=12, dtype=torch.float32, rate=1e-2, has_one_batch=False, **options):
    """The gradient is the batch, so that its noise and its bias are the ones that are given."""
    model, batch = nn.Linear(64, 64, bias=False).to(dtype), torch.randn(64, 64).to(dtype)
    DICE.manual_seed(0)
    for hook, size in ((noisy, noise), (biased, bias)):
        if size:
            model.weight.register_hook(functools.partial(hook, size=size))
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with freebench.watch(model, **options) as run:
        for _ in range(count):
            batch = batch if has_one_batch else torch.randn(64, 64).to(dtype)
            (model(torch.eye(64, dtype=dtype)) * batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert run.coverage.failed == {}
    return run


@pytest.mark.parametrize(
    ("noise", "bias", "verdict"),
    [
        (0.3, 0, "harmless"),
        (0.7, 0, "harmful"),
        (0.05, 0.02, "harmless"),
        (0.05, 0.1, "harmful"),
        (0.3, 0.1, "harmful"),
    ],
)
def test_noise_and_bias_are_measured_apart(noise, bias, verdict):
    run = harm_of(noise, bias)
    assert run.harm.verdict == verdict
    assert run.harm.noise == pytest.approx(noise, rel=0.1)
    assert run.harm.bias == pytest.approx(bias, abs=0.12 * noise + 0.05 * bias)
    assert run.summary().splitlines()[1] == f"freebench: {run.harm.reason}"
    assert read_report()["harm"]["verdict"] == verdict


def test_the_line_with_the_bias_is_named_and_not_the_one_with_the_largest_error():
    run = harm_of(noise=0.3, bias=0.12)
    assert run.findings[0].line == line_of(biased) - 4
    assert (run.harm.shares[0].line, run.harm.shares[0].share > 0.7) == (line_of(biased), True)
    assert f"test_harm_forecast.py:{line_of(biased)}" in run.harm.reason


@pytest.mark.parametrize(("noise", "bias", "severities"), [(0.3, 0, ["high", "medium"]), (0, 0.1, ["medium", "high"])])
def test_severity_follows_harm(noise, bias, severities):
    assert [harm_of(noise, bias, steps).findings[0].severity for steps in (2, 12)] == severities


def test_too_few_steps_say_how_many_more_it_takes():
    early = harm_of(0.1, count=3).harm
    assert (early.verdict, early.steps) == ("unknown", 3)
    assert harm_of(0.1, count=3 + early.steps_needed).harm.verdict == "harmless"


def test_steps_may_lie_far_apart():
    harm = harm_of(0.05, 0.1, count=200, steps=range(0, 200, 20)).harm
    assert (harm.verdict, harm.steps) == ("harmful", 10)


def test_one_batch_cannot_tell_bias_from_noise():
    assert harm_of(bias=0.1, has_one_batch=True).harm.verdict == "unknown"


def test_what_was_not_followed_is_never_called_harmless():
    assert harm_of(0.1, ops=["mm", "linear", "disturb"]).harm.verdict == "unknown"


@pytest.mark.parametrize(("rate", "verdict"), [(1e-2, "harmless"), (2e-5, "harmful")])
def test_the_update_that_rounding_drops_counts(rate, verdict):
    harm = harm_of(dtype=torch.bfloat16, rate=rate).harm
    weights = nn.Linear(64, 64).weight.detach().bfloat16()
    wanted = rate * torch.randn(64, 64).double()
    moved = (weights.double() + wanted).bfloat16().double() - weights.double()
    assert harm.lost_update == pytest.approx(float(1 - (moved * wanted).sum() / wanted.square().sum()), abs=0.05)
    assert harm.verdict == verdict


def test_a_nan_is_harmful_at_once():
    weight = torch.full((16,), 300.0, dtype=torch.float16, requires_grad=True)
    with freebench.watch() as run:
        weight.pow(3).sum().backward()
    assert run.harm.verdict == "harmful"


def test_a_gate_fails_on_the_forecast_alone(tmp_path):
    (tmp_path / "x.py").write_text(
        "import torch\n"
        "weight = torch.ones(4096).bfloat16().requires_grad_()\n"
        "optimizer = torch.optim.SGD([weight], 1e-6)\n"
        "for _ in range(10):\n"
        "    (weight * torch.randn(4096).bfloat16()).sum().backward()\n"
        "    optimizer.step()\n"
        "    optimizer.zero_grad()\n"
    )
    ended = command("run", "--fail-on", "high", "x.py")
    assert (ended.returncode, "failing on the forecast" in ended.stderr) == (3, True)
