import freebench
import pytest
import torch
from helpers import line_of, read_report, same_bits
from torch import nn


class Norm(nn.Module):
    def forward(self, x):
        power = x.pow(2).mean(-1, keepdim=True)  # culprit
        return x * power.rsqrt()


def large():
    return (torch.randn(4, 64) * 300).half()


def test_precision_is_carried_through_forward_and_backward_in_the_programs_dtypes():
    x, weights = large().requires_grad_(), torch.randn(4, 64).half() * 64
    exact = x.detach().double().requires_grad_()
    Norm()(exact).backward(weights.double())

    with freebench.watch(handler="fix", twin_dtype="float64") as run:
        y = Norm()(x)
        y.backward(weights)

    assert same_bits(y, Norm()(exact).half())
    assert same_bits(x.grad, exact.grad.half())
    assert run.findings == []
    assert {api["api"]: api["moved"] for api in read_report()["apis"] if api["stage"] == "forward"}["aten.pow"] == "inf"
    assert "substituted the results of" in run.summary()


@pytest.mark.parametrize(
    ("scope", "mended"),
    [
        ({"modules": ["left"]}, [True, False]),
        ({"lines": [f"test_shadow_fix.py:{line_of(Norm)}-{line_of(Norm) + 1}"]}, [True, True]),
        ({"ops": ["pow", "mean", "rsqrt"], "modules": ["right"]}, [False, True]),
        ({"ops": ["mul"]}, [False, False]),
    ],
)
def test_filters_confine_it(scope, mended):
    model, x = nn.ModuleDict({"left": Norm(), "right": Norm()}), large()
    with freebench.watch(model, handler="fix", **scope):
        results = [each(x) for each in model.values()]
    assert [not same_bits(each, Norm()(x)) for each in results] == mended


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(("scope", "moved"), [({}, [True, True]), ({"modules": ["1"]}, [False, True])])
def test_weights_and_optimizer_state_keep_their_precision_across_steps(scope, moved, foreach):
    def train(dtype, **options):
        model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)).to(dtype)
        [nn.init.ones_(weight) for weight in model.parameters()]
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, foreach=foreach)
        with freebench.watch(model, **options):
            for _ in range(100):
                model(torch.ones(1, dtype=dtype)).backward()
                optimizer.step()
                optimizer.zero_grad()
        return [weight.item() for weight in model.parameters()]

    exact = train(torch.float64)[0]
    expected = [pytest.approx(exact, abs=2**-8) if each else 1 for each in moved]
    assert train(torch.bfloat16) == [1, 1]
    assert train(torch.bfloat16, handler="fix", **scope) == expected


@pytest.mark.parametrize("clamp", [torch.clamp, torch.Tensor.clamp_])
def test_a_constant_from_the_dtype_is_that_of_a_wide_program(clamp):
    def floored(x):
        return clamp(x * 1, min=torch.finfo(x.dtype).eps)

    x = (0.002 * torch.rand(256) + 1e-4).half()
    with freebench.watch(handler="fix"):
        fixed = floored(x)
    assert torch.equal(fixed, floored(x.double()).half())
