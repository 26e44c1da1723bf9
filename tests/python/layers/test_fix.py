import pytest
import torch
from helpers import same_bits
from torch.nn import functional

pytestmark = pytest.mark.parametrize("layer", ["improve_precision", "to_cpu"])


def test_the_wider_result_is_substituted_with_its_dtype_and_graph(watch, layer):
    x = torch.tensor([150.0, 225.0, 300.0], dtype=torch.float16, requires_grad=True)
    target = torch.zeros_like(x)
    assert functional.mse_loss(x, target).isinf()

    with watch(perturb=layer, handler="fix") as run:
        loss = functional.mse_loss(x, target)
    loss.backward()

    assert same_bits(loss, x.double().square().mean().half())
    torch.testing.assert_close(x.grad, x.detach() / 1.5)
    assert "substituted the results of 1" in run.summary()


def test_an_in_place_operator_is_applied_once_and_its_aliases_see_it(watch, layer):
    """msprobe's fault 2."""
    base = torch.zeros(2, 2, dtype=torch.bfloat16)
    row = base[0]
    with watch(perturb=layer, handler="fix"):
        assert row.add_(1) is row
        assert base.to(torch.bfloat16) is base
    assert base.tolist() == [[1, 1], [0, 0]]
    assert base._version == 1


def test_backward_uses_the_substituted_result(watch, layer):
    x = torch.randn(4, 8, requires_grad=True)
    with watch(perturb=layer, handler="fix"), torch.autocast("cpu", torch.bfloat16):
        product = x @ x.T
        y = product.tanh()
    (gradient,) = torch.autograd.grad(y.sum(), product)
    assert same_bits(product, (x @ x.T).bfloat16())
    torch.testing.assert_close(gradient, 1 - y.detach().square(), atol=2**-8, rtol=2**-6)


def test_running_statistics_move_once(watch, layer):
    norm = torch.nn.BatchNorm1d(2, momentum=0.5).bfloat16()
    with watch(perturb=layer, handler="fix"):
        norm(torch.tensor([[1.0, 2.0], [3.0, 6.0]], dtype=torch.bfloat16))
    assert norm.running_mean.tolist() == [1, 2]
