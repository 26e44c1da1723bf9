"""The floor, the blame and the advice, each against what plain PyTorch gives for the same experiment."""

import copy
import re

import freebench
import pytest
import torch
from helpers import line_of, read_report
from torch import nn


def distance(got, true):
    return float((got.double() - true).norm() / true.norm())


def gradient(model, x):
    model.zero_grad()
    model(x).square().mean().backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def network(*middle):
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), *middle, nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_floor_is_what_rounding_the_weights_and_inputs_does_in_float64(dtype):
    model, x = network().double(), torch.randn(128, 64).double()
    rounded = copy.deepcopy(model).to(dtype)
    with freebench.watch(rounded, quiet=True) as run:
        gradient(rounded, x.to(dtype))
    true = distance(gradient(rounded.double(), x.to(dtype).double()), gradient(model, x))
    assert run.accuracy[0].floor == pytest.approx(true, rel=0.35)
    assert "from rounding the inputs alone" in run.summary().splitlines()[0]


def test_a_large_error_at_its_floor_is_stated_and_no_finding():
    x = (100 + torch.randn(256, 64)).bfloat16()
    with freebench.watch(quiet=True) as run:
        kept = (x * 3).sin()
    assert run.accuracy[0].output_error == pytest.approx(distance(kept, (x.double() * 3).sin()))
    assert (run.accuracy[0].output_error > 0.25, run.findings) == (True, [])


def test_a_healthy_run_measures_its_floor_in_few_steps():
    model = network().bfloat16()
    with freebench.watch(model, quiet=True) as run:
        for _ in range(20):
            gradient(model, torch.randn(32, 64).bfloat16())
            run.step()
    assert 1 <= sum(step.floor is not None for step in run.accuracy) <= 3


class Shifted(nn.Module):
    def __init__(self, shift, dtype=None):
        super().__init__()
        self.shift, self.dtype = shift, dtype

    def forward(self, x):
        return ((x.to(self.dtype or x.dtype) + self.shift) - self.shift).to(x.dtype)  # culprit


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(_, cotangent):
        return cotangent * 3


class Tripled(nn.Module):
    def forward(self, x):
        return Opaque.apply(x)


@pytest.mark.parametrize("guilty", range(4))
def test_one_of_several_equal_lines_is_blamed_through_a_custom_backward(guilty):
    model = network(*(Shifted(200 if i == guilty else 0.5) for i in range(4)), Tripled()).bfloat16()
    with freebench.watch(model, quiet=True) as run:
        gradient(model, torch.randn(64, 64).bfloat16())
    assert [(each.module, each.line) for each in run.findings] == [(str(2 + guilty), line_of(Shifted))]
    shares = [each.share for each in run.accuracy[0].shares]
    assert (min(shares) >= 0, shares[0] > 0.9, sum(shares) <= 1 + 1e-9) == (True, True, True)


def test_the_advice_gains_what_it_says():
    model, x = network(Shifted(200)).bfloat16(), torch.randn(64, 64).bfloat16()
    with freebench.watch(model, quiet=True) as run:
        gradient(model, x)
    left = float(re.search(r"with this line in float32, the error is ([\d.]+)%", run.findings[0].advice)[1]) / 100
    model[2].dtype = torch.float32
    exact = copy.deepcopy(model).double()
    exact[2].dtype = None
    assert left == pytest.approx(distance(gradient(model, x), gradient(exact, x.double())), rel=0.25)


@pytest.mark.parametrize(
    ("function", "is_from_dtype"),
    [
        (lambda x: x + 1 / 1024, False),
        (lambda x: x.clamp(min=2**-10), False),
        (lambda x: x + torch.finfo(x.dtype).eps, True),
        (lambda x: x.clamp(min=3 * torch.finfo(x.dtype).eps), True),
    ],
)
def test_a_constant_is_suspect_by_where_it_comes_from_and_not_by_its_value(function, is_from_dtype):
    x = (0.002 * torch.rand(64, 64) + 1e-4).half()
    with freebench.watch(quiet=True) as run:
        kept = function(x)
    assert (distance(kept, function(x.double())) > 0.05, bool(run.findings)) == (is_from_dtype, is_from_dtype)


def test_an_operators_row_leaves_out_the_error_that_it_was_given():
    x = (30 + torch.randn(64, 256)).bfloat16()
    with freebench.watch(quiet=True) as run:
        _kept = (x.square().mean(-1) - x.mean(-1).square()).neg()
    rows = {each["api"]: each["worst_error"] for each in read_report()["apis"]}
    assert (run.accuracy[0].output_error > 0.5, rows["aten.neg"], rows["aten.mean"] < 2**-8) == (True, 0, True)


def test_a_huge_gradient_hides_no_other():
    model, huge = network(Shifted(200)).bfloat16(), nn.Parameter(torch.zeros(64).bfloat16())
    model.register_parameter("huge", huge)
    with freebench.watch(model, quiet=True) as run:
        (model(torch.randn(64, 64).bfloat16()).square().mean() + 2**20 * huge.sum()).backward()
    assert (run.accuracy[0].gradient_error < 1e-6, [each.module for each in run.findings]) == (True, ["2"])


def test_an_overflow_is_blamed_and_not_the_call_that_makes_a_number_of_it():
    def distances(x):
        squares = x.square()  # culprit
        return squares.nan_to_num().sqrt()

    with freebench.watch(quiet=True) as run:
        _kept = distances((200 * torch.randn(64, 64)).half())
    assert [(each.kind, each.line) for each in run.findings] == [("overflow", line_of(distances))]


def test_a_logged_mean_that_is_all_rounding_is_quiet_and_a_logged_variance_is_low():
    weight, x = nn.Parameter(torch.randn(64)), torch.randn(64) * 3 + 8
    wide = 300 + torch.randn(256)
    for logged, found in (
        (lambda: ((x - x.mean()) * 1.0000001).mean(), []),
        (lambda: (wide * wide).mean() - wide.mean() ** 2, ["low"]),
    ):
        with freebench.watch(quiet=True) as run:
            logged().item()
            weight.square().sum().backward()
        assert [each.severity for each in run.findings] == found


def test_a_backward_for_symmetric_matrices_is_held_to_those():
    def solve(factor):
        class Solve(torch.autograd.Function):
            @staticmethod
            def forward(context, a, b):
                context.root = torch.linalg.cholesky(a)
                context.x = torch.cholesky_solve(b, context.root)
                return context.x.clone()

            @staticmethod
            def backward(context, cotangent):
                outer = torch.cholesky_solve(cotangent, context.root) @ context.x.T
                return -factor * (outer + outer.T), None

        m = torch.randn(5, 5)
        with freebench.watch(quiet=True) as run:
            Solve.apply((m @ m.T + torch.eye(5)).requires_grad_(), torch.randn(5, 2)).backward(torch.randn(5, 2))
        return [each.kind for each in run.findings]

    assert (solve(0.5), solve(1)) == ([], ["wrong_gradient"])


def test_a_call_with_many_results_runs_no_more_often_for_that():
    runs = []

    @torch.library.custom_op("subject::many", mutates_args=())
    def many(x: torch.Tensor, count: int) -> list[torch.Tensor]:
        return [x * i for i in range(count)]

    freebench.register_reference(many, lambda x, count: runs.append(count) or [x * i for i in range(count)])
    for count in (2, 20):
        with freebench.watch(quiet=True):
            many(torch.randn(8).exp(), count)
    assert runs.count(20) == runs.count(2)


@pytest.mark.parametrize(("margin", "is_lost"), [(1e-6, True), (2**-7, False)])
def test_a_bound_that_rounds_to_a_pole_is_blamed_at_its_clamp(margin, is_lost):
    def unsquashed(x):
        inside = x.clamp(margin - 1, 1 - margin)  # culprit
        return inside.atanh()

    x = (3 * torch.randn(256)).tanh().bfloat16()
    with freebench.watch(quiet=True) as run:
        kept = unsquashed(x)
    assert bool(kept.isinf().any()) == is_lost
    assert [(each.line, "bound" in each.advice) for each in run.findings] == [(line_of(unsquashed), True)] * is_lost


def test_small_probabilities_that_vanish_in_backward_are_an_underflow():
    head, x = nn.Linear(16, 8000, bias=False), (0.02 * torch.randn(256, 16)).half().requires_grad_()
    head.weight.data = (4 + 0.25 * torch.randn(8000, 16)).half()  # only their differences matter
    head.requires_grad_(False)
    with freebench.watch(quiet=True) as run:
        (nn.functional.cross_entropy(head(x).float(), torch.randint(8000, (256,))) / 20).backward()
    assert [(each.kind, each.stage) for each in run.findings] == [("underflow", "backward")]
