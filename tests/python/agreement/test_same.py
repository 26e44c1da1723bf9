"""`same` and `isolated`, each on sound and broken subjects."""

import random

import freebench
import pytest
import torch
import torch.nn.functional as F
from helpers import line_of, read_report
from torch.utils.checkpoint import checkpoint

dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)


def operands(dtype=torch.bfloat16):
    return (0.1 * torch.randn(8, 32)).to(dtype), (torch.randn(3, 32, 32) / 60).to(dtype)


def whole(x, weights):
    for w in weights:
        x = x + F.gelu(F.rms_norm(x, [32], eps=1e-6) @ w)  # culprit
    return x


def by_token(tokens, weights, epsilons=(1e-6,) * 3):
    rows = []
    for x in reversed(tokens.split(1)):
        for w, eps in zip(weights, epsilons, strict=True):
            h = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()  # culprit
            x = x + F.gelu(h @ w)
        rows.insert(0, x)
    return torch.cat(rows)


def gap(a, b):
    return float((a.double() - b.double()).norm() / b.double().norm())


@dtypes
def test_another_formula_in_another_order_is_rounding(dtype):
    x, w = operands(dtype)
    result = freebench.same(lambda: whole(x, w), lambda: by_token(x, w))
    assert result.verdict == ("identical" if torch.equal(whole(x, w), by_token(x, w)) else "rounding")
    assert (result.findings, result.coverage.failed, result.holds) == ([], {}, True)
    assert result.distance == pytest.approx(gap(by_token(x, w), whole(x, w)), rel=0.01)
    assert read_report()["agreement"]["verdict"] == result.verdict


@dtypes
def test_a_fault_below_the_noise_is_different_at_both_lines(dtype):
    (x, w), wrong = operands(dtype), (1e-6, 1e-5, 1e-6)
    result = freebench.same(lambda: whole(x, w), lambda: by_token(x, w, wrong))
    (finding,) = result.findings
    assert (result.verdict, finding.kind) == ("different", "mismatch")
    assert [step.line for step in finding.path] == [line_of(by_token), line_of(whole)]
    true = gap(by_token(x.double(), w.double(), wrong), whole(x.double(), w.double()))
    assert finding.error == result.wide_distance == pytest.approx(true) and true < 2**-9  # noqa: PT018


@torch.library.custom_op("subject::split_sum", mutates_args=())
def split_sum(x: torch.Tensor) -> torch.Tensor:
    """Like a kernel that splits its sum when there are few rows."""
    return x.sum(-1) if len(x) > 1 else sum(part.sum(-1) for part in x.chunk(8, -1))


def test_rounding_names_the_kernel_that_is_not_batch_invariant():
    def model(x):
        h = x.tanh()
        h = split_sum(h)  # culprit
        return h.exp()

    x = torch.randn(16, 64).bfloat16()
    result = freebench.same(lambda: model(x), lambda: torch.cat([model(row) for row in x.split(1)]))
    assert (result.verdict, [each.line for each in result.notes]) == ("rounding", [line_of(model)])
    assert "not batch-invariant" in result.summary()


def test_padding_and_copies_are_not_blamed():
    def model(x, w, gain=1):
        h = (x @ w).tanh()
        return (h @ w) * gain  # culprit

    x, (w, *_) = operands()
    padded = freebench.same(lambda: model(x, w), lambda: model(torch.cat([x.flip(1).exp(), x]), w, 1.01)[8:])
    assert [each.line for each in padded.findings] == [line_of(model)]


def test_saved_statistics_of_a_sound_forward_are_not_blamed():
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.scale = h.square().mean(-1, keepdim=True).rsqrt()
            return h * ctx.scale

        @staticmethod
        def backward(ctx, dy):
            return 2 * dy * ctx.scale  # culprit

    def gradient(norm):
        own = x.detach().requires_grad_()
        return torch.autograd.grad(norm(own).sin().sum(), own)

    x, _ = operands()
    result = freebench.same(lambda: gradient(lambda h: F.normalize(h) * 32**0.5), lambda: gradient(Norm.apply))
    assert [each.line for each in result.findings] == [line_of(Norm)]


@pytest.mark.parametrize(("keeps_draws", "verdict"), [(True, "identical"), (False, "different")])
def test_gradients_in_nests_and_the_random_state(keeps_draws, verdict):
    def block(h):
        return F.dropout(layer(h), 0.2 + random.random() * 0).tanh()

    def gradients(call):
        layer.zero_grad()
        (loss := call(x).square().sum()).backward()
        return {"loss": loss, "gradients": [each.grad for each in layer.parameters()], "name": "ignored"}

    (x, _), layer = operands(), torch.nn.Linear(32, 32).bfloat16()
    before = torch.get_rng_state(), random.getstate()
    recomputed = lambda h: checkpoint(block, h, use_reentrant=False, preserve_rng_state=keeps_draws)  # noqa: E731
    assert freebench.same(lambda: gradients(block), lambda: gradients(recomputed)).verdict == verdict
    assert (torch.equal(torch.get_rng_state(), before[0]), random.getstate()) == (True, before[1])


def test_a_table_that_the_first_run_caches_and_a_literal_keep_their_twins():
    (x, _), cache = operands(), []

    def scaled(factor):
        cache[:] = cache or [torch.arange(32.0).sin().bfloat16()]
        return x * cache[0] * factor

    result = freebench.same(lambda: scaled(0.1), lambda: scaled(torch.tensor([0.1], dtype=x.dtype)))
    assert (result.verdict, result.wide_distance) == ("rounding", 0)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.5, "different")])
def test_a_value_that_passes_through_python_is_a_stated_doubt(factor, verdict):
    x, _ = operands()
    result = freebench.same(lambda: x / 3 / x.std(), lambda: x / (3 * x.std().item() * factor))
    assert (result.verdict, "read into Python" in result.summary()) == (verdict, factor == 1)


@pytest.mark.parametrize(("shift", "verdict"), [(0, "rounding"), (1, "different")])
def test_a_choice_that_rounding_flips_is_no_mismatch(shift, verdict):
    def routed(total):
        return table[total.argmax(-1).tolist()].tanh()

    terms, table = (1 + torch.randn(3, 256, 8) / 64).bfloat16(), torch.randn(8, 4).bfloat16()
    terms[:, :, 0] += shift * torch.randn(3, 256).bfloat16()
    first = lambda: routed(terms.float().sum(0))  # noqa: E731
    result = freebench.same(first, lambda: routed(terms[0] * (1 + shift) + terms[1] + terms[2]))
    assert (result.verdict, result.distance > 0.1) == (verdict, True)


def test_tokens_that_differ_are_traced_to_their_scores():
    def tokens(bias):
        scores = x @ w[0]
        scores = scores + bias * x  # culprit
        return scores.softmax(-1).argmax(-1)

    x, w = operands()
    assert freebench.same(lambda: tokens(0), lambda: tokens(0)).verdict == "identical"
    assert [each.line for each in freebench.same(lambda: tokens(0), lambda: tokens(1)).findings] == [line_of(tokens)]


@pytest.mark.parametrize("order", [1, -1])
def test_a_nan_in_one_run_is_blamed_where_it_arises(order):
    def root(x):
        h = x.sqrt()  # culprit
        return h.tanh()

    x, _ = operands()
    result = freebench.same(*[lambda: x.abs().sqrt().tanh(), lambda: root(x)][::order])
    assert [each.line for each in result.findings] == [line_of(root)]


def test_a_run_beyond_the_memory_limit_is_still_located():
    x, w = operands()
    programs = lambda: whole(x, w), lambda: by_token(x, w, (1, 1, 1))
    with_plenty, result = (freebench.same(*programs, twin_memory=limit) for limit in (None, "100KiB"))
    assert (result.verdict, result.findings[0].line) == ("different", with_plenty.findings[0].line)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (lambda: torch.ones(2), lambda: torch.ones(3), r"second: .*shape \[3\].*first has the shape \[2\]"),
        (lambda: {"a": torch.ones(2)}, lambda: {"b": torch.ones(2)}, r"result\['a'\] has no tensor"),
        (lambda: None, lambda: None, "first: it returned NoneType"),
        (torch.ones(2), lambda: None, "first: expected a callable"),
        (lambda: torch.ones(2).to_sparse(), lambda: None, "cannot be compared .sparse"),
        (lambda: torch.ones(2), lambda total=torch.ones(2): total.add_(1), "second: it does not repeat itself"),  # noqa: B008
        (lambda total=torch.ones(2): total.add_(1), lambda: torch.ones(2), "first: it does not repeat itself"),  # noqa: B008
    ],
)
def test_bad_input_is_named(first, second, message):
    with pytest.raises(ValueError, match=message):
        freebench.same(first, second)


def test_the_programs_own_exception_is_passed_on():
    with pytest.raises(ZeroDivisionError):
        freebench.same(lambda: torch.ones(1), lambda: 1 / 0)


def attention(x, others, mask_before_convolution=True):
    h, is_real = torch.cat([x, others]).tanh(), torch.arange(len(x) + len(others)) < len(x)
    h = h * is_real[:, None] if mask_before_convolution else h
    h = F.avg_pool1d(h.T, 3, 1, 1).T  # culprit
    scores = h @ h.T
    weights = (scores - scores.max()).exp() * is_real  # the others only shift the rounding
    return (weights / weights.sum(-1, keepdim=True) @ h)[: len(x)]


@dtypes
@pytest.mark.parametrize("make", [torch.randn, torch.zeros], ids=["random", "zeros"])
def test_a_leak_is_found_at_the_call_that_mixes(dtype, make):
    x, others = torch.randn(6, 4).to(dtype), make(3, 4).to(dtype)
    assert freebench.isolated(attention, x, others).verdict == "isolated"
    result = freebench.isolated(lambda *both: attention(*both, False), x, others)
    assert (result.verdict, [(each.kind, each.line) for each in result.findings]) == (
        "leaks",
        [("leak", line_of(attention))],
    )


@dtypes
@pytest.mark.parametrize("levels", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("over", "verdict"), [((1,), "isolated"), ((0, 1), "leaks")])
def test_a_scale_that_the_batch_shares_is_a_leak(dtype, levels, over, verdict):
    def layer(x, others):
        h = torch.cat([x, others]).tanh() * torch.cat([x, others])
        scale = h.abs().amax(over, keepdim=True) / 127
        scaled = h / scale if levels.is_floating_point else (h / scale).round()
        return (scaled.to(levels).to(dtype) * scale)[: len(x)]

    result = freebench.isolated(layer, torch.randn(4, 32).to(dtype), 3 * torch.randn(12, 32).to(dtype))
    assert (result.verdict, len(result.findings), result.coverage.failed) == (verdict, verdict == "leaks", {})


def test_a_shift_of_the_rounding_is_no_leak():
    def shifted(x, others):
        top = others.max()
        return (x + top) - top

    result = freebench.isolated(shifted, *torch.randn(2, 64).bfloat16())
    assert (result.verdict, result.distance > 0) == ("isolated", True)


@pytest.mark.parametrize("others", [[3, 3, 3], [1, 5, 2]])
@pytest.mark.parametrize(("is_causal", "verdict"), [(True, "isolated"), (False, "leaks")])
def test_ids_are_changed_to_ids_that_occur(others, is_causal, verdict):
    def model(ids, later):
        h = table[torch.cat([ids, later["ids"]])]
        return F.scaled_dot_product_attention(h, h, h, is_causal=is_causal)[:4]

    table = torch.randn(6, 8)
    assert freebench.isolated(model, torch.tensor([0, 5, 1, 2]), {"ids": torch.tensor(others)}).verdict == verdict


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_nan_that_crosses_a_mask_is_a_leak(bad):
    def masked(x, others, select=False):
        h, is_real = torch.cat([x, others]) * 2, torch.arange(8) < 4
        h = h.where(is_real, 0) if select else h * is_real  # culprit
        return h.sum().tanh()

    x, others = torch.randn(2, 4) / 4
    assert freebench.isolated(masked, x, others).verdict == "isolated"
    others[1] = bad
    assert freebench.isolated(lambda *both: masked(*both, True), x, others).verdict == "isolated"
    assert [each.line for each in freebench.isolated(masked, x, others).findings] == [line_of(masked)]


def test_the_assertions():
    x, w = operands()
    freebench.testing.assert_same(lambda: whole(x, w), lambda: by_token(x, w))
    freebench.testing.assert_isolated(attention, x, x)
    with pytest.raises(AssertionError, match="rounding: "):
        freebench.testing.assert_same(lambda: whole(x, w), lambda: by_token(x, w), bitwise=True)
    with pytest.raises(AssertionError, match="mismatch"):
        freebench.testing.assert_same(lambda: x + 1, lambda: x + 2)
    with pytest.raises(AssertionError, match="leaks: "):
        freebench.testing.assert_isolated(torch.add, x, x)


def test_numbers_that_left_torch_and_literals_are_compared_exactly():
    x, w = torch.randn(16, 256).bfloat16(), torch.randn(256, 8).bfloat16()

    def in_halves(factor):
        return lambda: {"y": (x[:, :128] @ w[:128] + x[:, 128:] @ w[128:] * factor).tolist()}

    verdicts = [freebench.same(lambda: {"y": (x @ w).tolist()}, in_halves(each)).verdict for each in (1, 1.2)]
    for each in (0.1, 0.1001):
        verdicts.append(freebench.same(lambda: x * 0.1, lambda each=each: x * x.new_tensor(each)).verdict)
    assert verdicts == ["rounding", "different"] * 2


def test_a_kernel_is_not_called_variant_when_it_only_differs_between_the_runs():
    x, weight = torch.randn(8, 64).bfloat16(), torch.randn(64).bfloat16()
    result = freebench.same(lambda: (x * weight) * 3, lambda: torch.cat([(row * 3) * weight for row in x.split(1)]))
    assert (result.verdict, len(result.notes), "batch-invariant" in result.summary()) == ("rounding", 1, False)
