"""Errors that are too small for one step to show, and that add up."""

import freebench
import pytest
import torch


def average(update, dtype, steps=3):
    weight, mean = torch.ones(1024, requires_grad=True), (torch.rand(1024) + 1).to(dtype)
    with freebench.watch() as run:
        for _ in range(steps):
            (weight * torch.randn(1024)).sum().backward()
            with torch.no_grad():
                mean = update(mean, (mean + 0.1 * weight.grad.abs()).to(dtype))
            weight.grad = None
            run.step()
    return [each.kind for each in run.findings]


UPDATES = {
    "decay": lambda rate: lambda mean, new: mean.mul_(1 - rate).add_(new, alpha=10 * rate),
    "lerp": lambda rate: lambda mean, new: mean.lerp_(new, rate),
    "anew": lambda rate: lambda mean, new: mean * (1 - rate) + new * (10 * rate),
}


@pytest.mark.parametrize("spelling", ["decay", "lerp", "anew"])
@pytest.mark.parametrize(("dtype", "kinds"), [(torch.bfloat16, ["absorption"]), (torch.float32, [])])
def test_an_average_that_can_never_forget_is_found_at_once(dtype, kinds, spelling):
    assert average(UPDATES[spelling](1e-3), dtype, steps=1) == kinds


def test_an_average_with_a_large_rate_is_quiet():
    assert average(UPDATES["decay"](0.1), torch.bfloat16) == []


@torch.library.custom_op("subject::narrowed_product", mutates_args=())
def narrowed_product(x: torch.Tensor, y: torch.Tensor, how: str) -> torch.Tensor:
    exact = x.float() * y
    if x.dtype == torch.bfloat16 and how != "nearest":
        added = {"cut": 0, "away from zero": 65535, "at random": torch.arange(x.numel()) * 40503 % 65536}[how]
        exact = ((exact.view(torch.int32) + added) & -65536).int().view(torch.float32)
    return exact.to(x.dtype)


SIDES = {"cut": "small", "away from zero": "large", "nearest": None, "at random": None}


@pytest.mark.parametrize(("how", "side"), SIDES.items())
def test_a_kernel_that_always_errs_to_one_side_is_found_below_one_rounding(how, side):
    with freebench.watch() as run:
        for _ in range(20):
            _kept = narrowed_product(*torch.randn(2, 512).bfloat16(), how)
            run.step()
    found = [(each.kind, each.severity, f"too {side}" in each.evidence) for each in run.findings]
    assert found == [("inaccurate_kernel", "low", True)] * (side is not None)


def test_equal_values_that_are_all_rounded_one_way_are_quiet():
    x = torch.full((512,), 1.1).bfloat16()
    with freebench.watch() as run:
        _kept = [narrowed_product(x, x, "nearest") for _ in range(20)]
    assert run.findings == []


@pytest.mark.parametrize(
    ("dtype", "passes", "kinds"),
    [(torch.bfloat16, 300, ["absorption"]), (torch.bfloat16, 32, []), (torch.float32, 300, [])],
)
def test_gradients_that_pile_up_over_too_many_passes_are_found_within_their_tolerance(dtype, passes, kinds):
    model, batches = torch.nn.Linear(64, 8, bias=False).to(dtype), (torch.randn(passes, 4, 64) + 1).to(dtype)
    with freebench.watch(model) as run:
        for x in batches:
            model(x).sum().backward()
    assert run.accuracy[0].gradient_error < run.accuracy[0].tolerance
    assert [each.kind for each in run.findings] == kinds
