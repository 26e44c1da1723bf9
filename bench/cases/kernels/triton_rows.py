"""Triton kernels that work along rows, each wrong and mended; the culprits are model-labelled."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable


def require(condition, message):
    if not condition:
        raise ValueError(message)


def draw(*shapes, dtype=torch.float32, grad=False):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator).to(dtype).requires_grad_(grad) for shape in shapes)


def case(function, reference, inputs):
    return partial(function, bug=True), partial(function, bug=False), reference, inputs


def check(rank, *tensors):
    for tensor in tensors:
        require(tensor.ndim == rank and tensor.numel() > 0, f"expected a non-empty tensor of rank {rank}")
        require(tensor.dtype in (torch.float16, torch.float32), "expected float16 or float32")
        require(tensor.dtype == tensors[0].dtype, "expected one dtype")


@triton.jit
def layer_norm_kernel(X, Y, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + cols
    x = tl.load(X + at, cols < n, other=0.0).to(tl.float32)
    x = tl.where(cols < n, x - tl.load(X + tl.program_id(0) * n).to(tl.float32), 0.0)
    mean = tl.sum(x, 0) / n
    if BUG:  # noqa: SIM108
        centred = x - mean  # culprit
    else:
        centred = tl.where(cols < n, x - mean, 0.0)
    variance = tl.sum(centred * centred, 0) / n
    tl.store(Y + at, centred / tl.sqrt(variance + 1e-5), cols < n)


def layer_norm(x, *, bug):
    check(2, x)
    y = x.new_empty(x.shape)
    layer_norm_kernel[(len(x),)](x.contiguous(), y, x.shape[1], triton.next_power_of_2(x.shape[1]), bug)
    return y


def layer_norm_reference(x):
    return torch.nn.functional.layer_norm(x, x.shape[-1:])


@triton.jit
def rms_norm_kernel(X, W, Y, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + cols
    x = tl.load(X + at, cols < n, other=0.0)
    w = tl.load(W + cols, cols < n, other=0.0)
    wide = x.to(tl.float32)
    if BUG:  # noqa: SIM108
        squares = (x * x).to(tl.float32)  # culprit
    else:
        squares = wide * wide
    tl.store(Y + at, wide / tl.sqrt(tl.sum(squares, 0) / n + 1e-6) * w, cols < n)


def rms_norm(x, w, *, bug):
    check(2, x)
    require(w.shape == x.shape[1:] and w.dtype == x.dtype, "expected one weight per column")
    y = x.new_empty(x.shape)
    rms_norm_kernel[(len(x),)](x.contiguous(), w.contiguous(), y, len(w), triton.next_power_of_2(len(w)), bug)
    return y


def rms_norm_reference(x, w):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * w).to(x.dtype)


@triton.jit
def swiglu_kernel(G, U, Y, n, g_row, g_col, u_row, u_col, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    gate = tl.load(G + row * g_row + cols * g_col, cols < n, other=0.0).to(tl.float32)
    if BUG:
        up = tl.load(U + row * g_row + cols * u_col, cols < n, other=0.0)  # culprit
    else:
        up = tl.load(U + row * u_row + cols * u_col, cols < n, other=0.0)
    tl.store(Y + row * n + cols, gate * tl.sigmoid(gate) * up, cols < n)


def swiglu(gate, up, *, bug):
    check(2, gate, up)
    require(gate.shape == up.shape, "expected one shape")
    y = gate.new_empty(gate.shape)
    rows, n = gate.shape
    swiglu_kernel[(rows,)](gate, up, y, n, *gate.stride(), *up.stride(), triton.next_power_of_2(n), bug)
    return y


def swiglu_reference(gate, up):
    return torch.nn.functional.silu(gate) * up


@triton.jit
def cumsum_kernel(X, Y, N: tl.constexpr, BLOCK: tl.constexpr, BUG: tl.constexpr):
    base = tl.program_id(0) * N
    carry = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(X + base + cols, cols < N, other=0.0).to(tl.float32)
        tl.store(Y + base + cols, carry + tl.cumsum(x, 0), cols < N)
        if BUG:
            carry = tl.zeros_like(carry) + tl.sum(x, 0)  # culprit
        else:
            carry += tl.sum(x, 0)


def cumsum(x, *, bug):
    check(2, x)
    y = x.new_empty(x.shape)
    cumsum_kernel[(len(x),)](x.contiguous(), y, x.shape[1], 64, bug)
    return y


def cumsum_reference(x):
    return x.cumsum(-1)


@triton.jit
def logsumexp_kernel(X, Y, N: tl.constexpr, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0)
    top = tl.full((), float("-inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(X + row * N + cols, cols < N, other=float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x, 0))
        if BUG:  # noqa: SIM108
            shift = new_top  # culprit
        else:
            shift = tl.where(tl.abs(new_top) == float("inf"), 0.0, new_top)
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(x - shift), 0)
        top = new_top
    tl.store(Y + row, top + tl.log(total))


def logsumexp(x, *, bug):
    check(2, x)
    require((x < torch.inf).all(), "expected finite scores, or -inf where masked")
    y = x.new_empty(len(x))
    logsumexp_kernel[(len(x),)](x.contiguous(), y, x.shape[1], 32, bug)
    return y


def logsumexp_reference(x):
    return x.logsumexp(-1)


@triton.jit
def argmax_kernel(X, Y, N: tl.constexpr, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0)
    best = tl.full((), float("-inf"), tl.float32)
    place = tl.zeros((), tl.int32)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(X + row * N + cols, cols < N, other=float("-inf")).to(tl.float32)
        top = tl.max(x, 0)
        if BUG:  # noqa: SIM108
            better = top >= best  # culprit
        else:
            better = top > best
        place = tl.where(better, tl.min(tl.where(x == top, cols, N), 0), place)
        best = tl.maximum(best, top)
    tl.store(Y + row, place)


def argmax(x, *, bug):
    check(2, x)
    require(not x.isnan().any(), "expected no NaN")
    y = x.new_empty(len(x), dtype=torch.int64)
    argmax_kernel[(len(x),)](x.contiguous(), y, x.shape[1], 32, bug)
    return y


def argmax_reference(x):
    return x.argmax(-1)


@triton.jit
def cross_entropy_kernel(X, T, DY, OUT, n, BLOCK: tl.constexpr, BACKWARD: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    target = tl.load(T + row)
    x = tl.load(X + row * n + cols, cols < n, other=float("-inf")).to(tl.float32)
    x -= tl.max(x, 0)
    log_p = x - tl.log(tl.sum(tl.exp(x), 0))
    if BACKWARD:
        if BUG:  # noqa: SIM108
            dy = tl.load(DY + row)  # culprit
        else:
            dy = tl.load(DY + row, target != -100, other=0.0)
        tl.store(OUT + row * n + cols, (tl.exp(log_p) - tl.where(cols == target, 1.0, 0.0)) * dy, cols < n)
    else:
        tl.store(OUT + row, -tl.sum(tl.where(cols == target, log_p, 0.0), 0))


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, target, bug):
        ctx.save_for_backward(x, target)
        ctx.bug = bug
        rows, n = x.shape
        loss = x.new_empty(rows)
        cross_entropy_kernel[(rows,)](x, target, loss, loss, n, triton.next_power_of_2(n), False, bug)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        x, target = ctx.saved_tensors
        rows, n = x.shape
        dx = x.new_empty(x.shape)
        cross_entropy_kernel[(rows,)](x, target, dy.contiguous(), dx, n, triton.next_power_of_2(n), True, ctx.bug)
        return dx, None, None


def cross_entropy(x, target, *, bug):
    check(2, x)
    require(target.shape == x.shape[:1] and target.dtype == torch.int64, "expected one int64 target per row")
    require(((target == -100) | ((target >= 0) & (target < x.shape[1]))).all(), "target out of range")
    return CrossEntropy.apply(x.contiguous(), target.contiguous(), bug)


def cross_entropy_reference(x, target):
    return torch.nn.functional.cross_entropy(x, target, reduction="none")


def cross_entropy_inputs():
    return *draw((6, 40), grad=True), torch.tensor([3, 17, 0, 39, 8, 21])


CASES = {
    "layer_norm": case(layer_norm, layer_norm_reference, lambda: draw((4, 64))),
    "rms_norm": case(rms_norm, rms_norm_reference, lambda: draw((4, 96), (96,), dtype=torch.float16)),
    "swiglu": case(swiglu, swiglu_reference, lambda: draw((6, 48), (6, 48))),
    "cumsum": case(cumsum, cumsum_reference, lambda: draw((4, 100))),
    "logsumexp": case(logsumexp, logsumexp_reference, lambda: draw((4, 80))),
    "argmax": case(argmax, argmax_reference, lambda: draw((4, 80))),
    "cross_entropy": case(cross_entropy, cross_entropy_reference, cross_entropy_inputs),
}
