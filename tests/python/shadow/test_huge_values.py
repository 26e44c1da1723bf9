"""A few huge values hide nothing. The oracle is the same result without them."""

import types

import freebench
import pytest
import torch
from freebench._engine import native
from torch import nn

MASKS = {
    "-1e4": lambda x: x + torch.where(torch.arange(x.shape[-1]) < 2, -1e4, 0).to(x.dtype),
    "-1e9": lambda x: x.masked_fill(torch.arange(x.shape[-1]) < 2, -1e9),
    "lowest": lambda x: x.masked_fill(torch.arange(x.shape[-1]) < 2, torch.finfo(x.dtype).min),
    "most": lambda x: x.masked_fill(torch.arange(x.shape[-1]) < x.shape[-1] - 8, -1e9),
}


@pytest.fixture(params=MASKS)
def masked(request):
    return MASKS[request.param]


def rest(x, masked):
    return x[masked(torch.zeros_like(x)) == 0].double()


def error(ours, exact):
    return float((ours - exact).norm() / exact.norm())


def variance(x):
    return x.square().mean(-1) - x.mean(-1).square()


def test_same_measures_the_rest(masked):
    x = torch.randn(8, 64)
    result = freebench.same(lambda: masked(x), lambda: masked(x * 1.01), quiet=True)
    assert (result.verdict, result.distance) == ("different", pytest.approx(0.01, rel=0.01))
    assert freebench.same(lambda: masked(x), lambda: masked(x * 3 / 3), quiet=True).holds


def test_a_masked_result_does_not_hide_another(masked):
    x = torch.randn(8, 64)
    assert not freebench.same(lambda: (masked(x), x * 1), lambda: (masked(x), x * 1.01), quiet=True).holds


def test_isolated_measures_the_rest(masked):
    x, others = torch.randn(8, 64), torch.randn(4, 64)
    assert freebench.isolated(lambda x, others: masked(x - others.mean(0)), x, others, quiet=True).verdict == "leaks"
    assert freebench.isolated(lambda x, others: masked(torch.cat([x, others]))[:8], x, others, quiet=True).holds


def test_a_watch_states_the_error_of_the_rest_and_finds_its_line(masked):
    x = (30 + torch.randn(32, 64, 64)).bfloat16()
    with freebench.watch(quiet=True) as run:
        kept = masked(variance(x))
    true = error(rest(kept, masked), rest(variance(x.double()), masked))
    assert run.accuracy[0].output_error == pytest.approx(true, rel=0.01)
    assert [each.kind for each in run.findings] == ["cancellation"]


def test_a_sound_model_with_a_mask_is_quiet_and_needs_no_rescue(masked):
    class Head(nn.Linear):
        def forward(self, x):
            return masked(super().forward(x))

    model, x = Head(64, 64).bfloat16(), torch.randn(32, 64).bfloat16()
    assert freebench.check(model, x) == []
    assert freebench.rescue(model, x, quiet=True).outcome == "not needed"


def test_records_are_compared_by_the_rest(masked):
    x = torch.randn(8, 64)
    assert native.compare_tensors(masked(x * 1.1), masked(x)).error == pytest.approx(0.1, rel=0.01)


def test_what_is_zero_but_for_rounding_is_no_rest():
    q = torch.linalg.qr(torch.randn(32, 32, dtype=torch.float64))[0]
    exact, ours = 1000 * q @ q.T, 1000 * q.float() @ q.float().T
    assert native.compare_tensors(ours, exact).error == pytest.approx(error(ours, exact))


@pytest.mark.parametrize("count", [2, 5, 30, 1000])
def test_large_values_of_one_distribution_do_not_stand_apart(count):
    assert not any(native.stands_apart(1e4 * torch.randn(count)).any() for _ in range(200))


@pytest.mark.parametrize("wrap", [lambda y: types.SimpleNamespace(logits=[y]), lambda y: {"text": f"{y.sum():.1f}"}])
def test_same_looks_into_any_result(wrap):
    x = torch.rand(16)
    assert not freebench.same(lambda: (wrap(x * 1), x + 1), lambda: (wrap(x * 2), x + 1), quiet=True).holds
    assert freebench.same(lambda: (wrap(x * 2), x + 1), lambda: (wrap(x + x), x + 1), quiet=True).holds


def test_a_result_that_cannot_be_read_is_refused():
    x = torch.rand(16)
    with pytest.raises(ValueError, match=r"first: its result\[1\] is a generator, whose values cannot be read"):
        freebench.same(lambda: (x + 1, (each for each in x)), lambda: x, quiet=True)
