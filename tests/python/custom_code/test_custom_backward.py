"""Hand-written backwards, against the slopes of their forwards."""

import freebench
import pytest
import torch
from helpers import line_of, same_bits


def function(forward, derivative):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return forward(x, weight)

        @staticmethod
        def backward(ctx, grad):  # culprit
            return derivative(grad, *ctx.saved_tensors)

    return Function.apply


def inputs(dtype=torch.float32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in ((16, 32), (32,))]


def watched(apply, dtype=torch.float32, **options):
    x, weight = inputs(dtype)
    with freebench.watch(**options) as run:
        apply(x, weight).backward(torch.randn(16, 32).to(dtype))
    assert run.coverage.failed == {}
    return run


def gated(x, weight):
    return x * x.sigmoid() * weight


def slope(x):
    return x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def of_weight(grad, x):
    return (grad * x * x.sigmoid()).sum(0)


WRONG = {
    "x is 2 times": lambda grad, x, weight: (2 * grad * weight * slope(x), of_weight(grad, x)),
    "a term is missing": lambda grad, x, weight: (grad * weight * x.sigmoid(), of_weight(grad, x)),
    "weight is zero": lambda grad, x, weight: (grad * weight * slope(x), None),
    "weight is 0.0625 times": lambda grad, x, weight: (grad * weight * slope(x), of_weight(grad, x) / 16),
}
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])


@dtypes
@pytest.mark.parametrize("how", WRONG)
def test_a_wrong_backward_is_found_with_its_argument_and_how_it_is_wrong(how, dtype):
    (finding,) = watched(function(gated, WRONG[how]), dtype).findings
    assert (finding.kind, finding.stage, finding.line) == ("wrong_gradient", "backward", line_of(function))
    assert finding.input == ("weight" if how.startswith("weight") else "x")
    assert how in finding.evidence
    assert finding.wide_run_shares_it


@dtypes
def test_the_right_one_is_checked_and_quiet(dtype):
    run = watched(function(gated, lambda grad, x, weight: (grad * weight * slope(x), of_weight(grad, x))), dtype)
    assert (run.findings, run.notes) == ([], [])
    assert [each["checked"] for each in run._report()["apis"] if each["api"] == "autograd.Function"] == [1]


def test_the_derivative_of_a_similar_function_is_found_in_float32():
    def derivative(grad, x, weight):
        return torch.ops.aten.gelu_backward(grad * weight, x), (grad * x * (1.702 * x).sigmoid()).sum(0)

    (finding,) = watched(function(lambda x, weight: x * (1.702 * x).sigmoid() * weight, derivative)).findings
    assert (finding.kind, finding.input) == ("wrong_gradient", "x")
    assert finding.error < 0.03


ON_PURPOSE = {
    "straight through": (lambda x, w: (4 * x).round() / 4 + w, lambda grad, x, w: (grad, grad.sum(0))),
    "surrogate": (lambda x, w: (x > w).to(x.dtype), lambda grad, x, w: (grad / (1 + (x - w).abs()) ** 2, None)),
    "reversal": (lambda x, w: x.view_as(x), lambda grad, x, w: (-0.3 * grad, None)),
}


@pytest.mark.parametrize("name", ON_PURPOSE)
def test_one_that_is_wrong_on_purpose_is_a_note(name):
    run = watched(function(*ON_PURPOSE[name]))
    assert (run.findings, [each.kind for each in run.notes]) == ([], ["wrong_gradient"])


@pytest.mark.parametrize(("factor", "kinds"), [(1, []), (2, ["wrong_gradient"])])
def test_through_a_quantizer_the_slope_is_that_without_the_rounding(factor, kinds):
    def forward(x, weight):
        return (x / x.abs().max() * 7).round() * x.abs().max() / 7 + weight

    run = watched(function(forward, lambda grad, x, w: (factor * grad, grad.sum(0))))
    assert (run.findings, [each.kind for each in run.notes]) == ([], kinds)
    assert run.accuracy[0].output_error > 0.05


@pytest.mark.parametrize(("factor", "kinds"), [(2, []), (1, ["wrong_gradient"])])
def test_side_effects_and_draws_happen_once(factor, kinds):
    calls = []

    def forward(x, weight):
        calls.append(torch.rand_like(x) < 0.5)
        return 2 * x * calls[-1] + weight

    def backward(grad, x, weight):
        calls.append(None)
        return factor * grad * calls[-2], grad.sum(0)

    torch.manual_seed(0)
    x, weight = inputs()
    function(forward, backward)(x, weight).backward(torch.randn(16, 32))
    state = torch.get_rng_state()
    torch.manual_seed(0)
    assert [each.kind for each in watched(function(forward, backward)).findings] == kinds
    assert len(calls) == 4
    assert same_bits(torch.get_rng_state(), state)


def test_a_gradient_that_is_added_to_a_buffer_instead_is_no_finding():
    def backward(grad, x, weight):
        main_grad.add_(of_weight(grad, x))
        return grad * weight * slope(x), None

    main_grad = torch.zeros(32)
    assert watched(function(gated, backward)).findings == []


def test_a_forward_that_leaves_torch_is_counted():
    def forward(x, weight):
        return torch.from_numpy(x.detach().numpy() ** 2) + weight

    run = watched(function(forward, lambda grad, x, weight: (2 * x * grad, grad.sum(0))))
    assert (run.findings, run.coverage.skipped["backward of unchecked code"]) == ([], 1)


@pytest.mark.parametrize(("factor", "found"), [(3, []), (2, [("wrong_gradient", "x")])])
def test_register_autograd(factor, found):
    @torch.library.custom_op(f"backward_tests::cube{factor}", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    def keep(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    cube.register_autograd(lambda ctx, grad: factor * ctx.saved_tensors[0] ** 2 * grad, setup_context=keep)
    assert [(each.kind, each.input) for each in watched(lambda x, _: cube(x)).findings] == found


def test_check_runs_the_backward():
    assert [each.kind for each in freebench.check(function(gated, WRONG["x is 2 times"]), *inputs())] == [
        "wrong_gradient"
    ]


@pytest.mark.parametrize(("power", "kinds"), [(3, []), (1, ["wrong_gradient"])])
def test_a_zero_gradient_is_right_at_a_saddle(power, kinds):
    class Power(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x**power + (power == 1))
        backward = staticmethod(lambda _, gradient: 0 * gradient)

    assert [each.kind for each in freebench.check(Power.apply, torch.zeros(32, requires_grad=True))] == kinds
