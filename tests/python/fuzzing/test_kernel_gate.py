"""`assert_robust`, on functions that address memory as a kernel does."""

import freebench
import pytest
import torch
from freebench.testing import assert_robust


def raw(x, shape):
    """What a pointer to its first value sees."""
    return x.as_strided(shape, torch.empty(shape, device="meta").stride())


def in_blocks(x):
    return -(-len(x) // 8) * 8


def forgets_the_tail(x):
    y, whole = torch.empty_like(x), len(x) // 8 * 8
    y[:whole] = 2 * x[:whole]
    return y


def writes_too_far(x):
    y = torch.empty(x.shape)
    raw(y, [in_blocks(x), x.shape[1]]).zero_()
    return y.copy_(2 * x)


def reads_too_far(x):
    rows = raw(x.contiguous(), [in_blocks(x), x.shape[1]])
    return 2 * x + (rows * 0).sum()


def overwrites_float32(x):
    return x.float().mul_(2).to(x.dtype)


class AssumesOneGradient(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return 2 * x

    @staticmethod
    def backward(_context, gradient):
        return 2 * raw(gradient, gradient.shape) if all(gradient.stride()) else 2 * gradient


WRONG = {
    "strides": (lambda x: 2 * raw(x, x.shape), torch.float32, "`x` has gaps between its rows"),
    "tail": (forgets_the_tail, torch.float32, "has the shape"),
    "store": (writes_too_far, torch.float32, "writes beyond the end of a tensor from `empty`"),
    "load": (reads_too_far, torch.float32, "holds NaNs"),
    "in place": (overwrites_float32, torch.float16, "It overwrites `x`"),
}


@pytest.mark.parametrize("reference", [None, lambda x: x + x])
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_assumption_fails(name, reference):
    kernel, dtype, words = WRONG[name]
    x = torch.randn(16, 6).to(dtype)
    assert kernel(x.clone()).equal(x + x)
    with pytest.raises(AssertionError, match=words):
        assert_robust(kernel, x, reference=reference)


def test_backward_is_held_to_it_too():
    with pytest.raises(AssertionError, match="the gradient of the result has gaps"):
        assert_robust(AssumesOneGradient.apply, torch.randn(16, 6).requires_grad_())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_another_formula_passes_without_a_tolerance_but_another_constant_does_not(dtype):
    def norm(x, eps=1e-5):
        wide = x.float()
        return (wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt()).to(x.dtype)

    def reference(x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-5)

    x = torch.randn(4, 16).to(dtype).requires_grad_()
    assert_robust(norm, x, reference=reference)
    with pytest.raises(AssertionError, match="the inputs are as given"):
        assert_robust(lambda x: norm(x, 1e-4), x, reference=reference, seconds=0.01)


def test_a_size_that_is_refused_is_counted_and_no_finding():
    def careful(x):
        if len(x) % 8:
            raise ValueError("expected whole blocks")
        return forgets_the_tail(x)

    result = freebench.fuzz(careful, torch.randn(16, 6), reference=lambda x: x + x, quiet=True)
    assert (result.findings, result.refused["sizes"] > 0) == ([], True)
