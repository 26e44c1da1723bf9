"""Triton kernels for products, attention and look-ups, each wrong and mended; the culprits are model-labelled."""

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
def tile(P, rows, cols, height, width):
    inside = (rows[:, None] < height) & (cols[None, :] < width)
    return tl.load(P + rows[:, None] * width + cols[None, :], inside, other=0.0).to(tl.float32)


@triton.jit
def put(P, rows, cols, height, width, value):
    tl.store(P + rows[:, None] * width + cols[None, :], value, (rows[:, None] < height) & (cols[None, :] < width))


@triton.jit
def matmul_kernel(A, B, C, m, n, K: tl.constexpr, BLOCK: tl.constexpr, BUG: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(K // BLOCK if BUG else (K + BLOCK - 1) // BLOCK):  # culprit
        inner = step * BLOCK + tl.arange(0, BLOCK)
        total += tl.dot(tile(A, rows, inner, m, K), tile(B, inner, cols, K, n), input_precision="ieee")
    put(C, rows, cols, m, n, total)


def product_sizes(a, b):
    check(2, a, b)
    require(a.shape[1] == b.shape[0], "inner sizes differ")
    return a.shape[0], b.shape[1], a.shape[1]


def matmul(a, b, *, bug):
    m, n, k = product_sizes(a, b)
    c = a.new_empty(m, n)
    matmul_kernel[(triton.cdiv(m, 16), triton.cdiv(n, 16))](a.contiguous(), b.contiguous(), c, m, n, k, 16, bug)
    return c


def matmul_reference(a, b):
    return a @ b


@triton.jit
def grouped_kernel(A, B, C, m, n, K: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr, BUG: tl.constexpr):
    per_group = GROUP * tl.cdiv(n, BLOCK)
    first = tl.program_id(0) // per_group * GROUP
    within = tl.program_id(0) % per_group
    if BUG:  # noqa: SIM108
        height = GROUP  # culprit
    else:
        height = tl.minimum(tl.cdiv(m, BLOCK) - first, GROUP)
    rows = (first + within % height) * BLOCK + tl.arange(0, BLOCK)
    cols = within // height * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        total += tl.dot(tile(A, rows, inner, m, K), tile(B, inner, cols, K, n), input_precision="ieee")
    put(C, rows, cols, m, n, total)


def grouped_matmul(a, b, *, bug):
    m, n, k = product_sizes(a, b)
    c = a.new_empty(m, n)
    grid = (triton.cdiv(m, 16) * triton.cdiv(n, 16),)
    grouped_kernel[grid](a.contiguous(), b.contiguous(), c, m, n, k, 16, 2, bug)
    return c


@triton.jit
def attention_kernel(Q, K, V, Y, m, n, d, scale, BLOCK: tl.constexpr, DEPTH: tl.constexpr, BUG: tl.constexpr):
    rows = tl.program_id(0) * 16 + tl.arange(0, 16)
    keys = tl.arange(0, BLOCK)
    dims = tl.arange(0, DEPTH)
    scores = tl.dot(tile(Q, rows, dims, m, d), tl.trans(tile(K, keys, dims, n, d)), input_precision="ieee") * scale
    if BUG:  # noqa: SIM108
        last = rows  # culprit
    else:
        last = rows + n - m
    scores = tl.where((keys[None, :] <= last[:, None]) & (keys[None, :] < n), scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights /= tl.sum(weights, 1)[:, None]
    put(Y, rows, dims, m, d, tl.dot(weights, tile(V, keys, dims, n, d), input_precision="ieee"))


def causal_attention(q, k, v, *, bug):
    """The queries are the last positions of the keys' sequence."""
    check(2, q, k, v)
    require(k.shape == v.shape and q.shape[1] == k.shape[1] and len(q) <= len(k), "shapes do not fit")
    m, (n, d) = len(q), k.shape
    y = q.new_empty(m, d)
    blocks = [max(16, triton.next_power_of_2(size)) for size in (n, d)]
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    attention_kernel[(triton.cdiv(m, 16),)](q, k, v, y, m, n, d, d**-0.5, *blocks, bug)
    return y


def causal_attention_reference(q, k, v):
    seen = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
    return (q @ k.T * q.shape[1] ** -0.5).masked_fill(~seen, -torch.inf).softmax(-1) @ v


@triton.jit
def head_scores_kernel(Q, K, Y, heads, shared, n, d, BLOCK: tl.constexpr, DEPTH: tl.constexpr, BUG: tl.constexpr):
    head = tl.program_id(0)
    keys = tl.arange(0, BLOCK)
    dims = tl.arange(0, DEPTH)
    if BUG:  # noqa: SIM108
        key_head = head % shared  # culprit
    else:
        key_head = head // (heads // shared)
    q = tl.load(Q + head * d + dims, dims < d, other=0.0).to(tl.float32)
    tl.store(Y + head * n + keys, tl.sum(tile(K + key_head * n * d, keys, dims, n, d) * q[None, :], 1), keys < n)


def head_scores(q, k, *, bug):
    """Scores of one decoding step, where neighbouring query heads may share a key head."""
    check(2, q)
    check(3, k)
    require(q.dtype == k.dtype and len(q) % len(k) == 0 and q.shape[1] == k.shape[2], "q does not fit k")
    y = q.new_empty(len(q), k.shape[1])
    blocks = [triton.next_power_of_2(size) for size in k.shape[1:]]
    head_scores_kernel[(len(q),)](q.contiguous(), k.contiguous(), y, len(q), *k.shape, *blocks, bug)
    return y


def head_scores_reference(q, k):
    return torch.einsum("hd,hnd->hn", q, k.repeat_interleave(len(q) // len(k), 0))


@triton.jit
def matvec_kernel(A, X, Y, n, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    a = tl.load(A + row * n + cols, cols < n, other=0.0).to(tl.float32)
    tl.store(Y + row, tl.sum(a * tl.load(X + cols, cols < n, other=0.0), 0))


@triton.jit
def matvec_backward_kernel(A, X, DY, DA, DX, m, n, ROWS: tl.constexpr, BUG: tl.constexpr):
    rows = tl.arange(0, ROWS)
    cols = tl.program_id(0) * 32 + tl.arange(0, 32)
    dy = tl.load(DY + rows, rows < m, other=0.0).to(tl.float32)
    x = tl.load(X + cols, cols < n, other=0.0).to(tl.float32)
    put(DA, rows, cols, m, n, dy[:, None] * x[None, :])
    a = tile(A, rows, cols, m, n)
    if BUG:  # noqa: SIM108
        dx = tl.sum(a, 0) * tl.load(DY)  # culprit
    else:
        dx = tl.sum(a * dy[:, None], 0)
    tl.store(DX + cols, dx, cols < n)


class Matvec(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, x, bug):
        ctx.save_for_backward(a, x)
        ctx.bug = bug
        y = a.new_empty(len(a))
        matvec_kernel[(len(a),)](a, x, y, len(x), triton.next_power_of_2(len(x)))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        a, x = ctx.saved_tensors
        m, n = a.shape
        da, dx = a.new_empty(m, n), x.new_empty(n)
        grid = (triton.cdiv(n, 32),)
        matvec_backward_kernel[grid](a, x, dy.contiguous(), da, dx, m, n, triton.next_power_of_2(m), ctx.bug)
        return da, dx, None


def matvec(a, x, *, bug):
    check(2, a)
    require(x.shape == a.shape[1:] and x.dtype == a.dtype, "expected one value per column")
    return Matvec.apply(a.contiguous(), x.contiguous(), bug)


@triton.jit
def embedding_kernel(W, IDS, Y, d, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    tl.store(Y + row * d + cols, tl.load(W + tl.load(IDS + row) * d + cols, cols < d), cols < d)


@triton.jit
def embedding_backward_kernel(DY, IDS, DW, d, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    dy = tl.load(DY + row * d + cols, cols < d, other=0.0).to(tl.float32)
    at = DW + tl.load(IDS + row) * d + cols
    if BUG:
        tl.store(at, dy, cols < d)  # culprit
    else:
        tl.atomic_add(at, dy, cols < d)


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w, ids, bug):
        ctx.save_for_backward(ids)
        ctx.shape, ctx.bug = w.shape, bug
        d = w.shape[1]
        y = w.new_empty(len(ids), d)
        embedding_kernel[(len(ids),)](w, ids, y, d, triton.next_power_of_2(d))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        (ids,) = ctx.saved_tensors
        d = ctx.shape[1]
        dw = dy.new_zeros(ctx.shape, dtype=torch.float32)
        embedding_backward_kernel[(len(ids),)](dy.contiguous(), ids, dw, d, triton.next_power_of_2(d), ctx.bug)
        return dw.to(dy.dtype), None, None


def embedding(w, ids, *, bug):
    check(2, w)
    require(ids.ndim == 1 and len(ids) > 0 and ids.dtype == torch.int64, "expected a non-empty int64 vector")
    require(((ids >= 0) & (ids < len(w))).all(), "index out of range")
    return Embedding.apply(w.contiguous(), ids.contiguous(), bug)


def embedding_reference(w, ids):
    return torch.nn.functional.embedding(ids, w)


def embedding_inputs():
    return *draw((30, 24), grad=True), torch.tensor([4, 19, 0, 27, 11, 8])


@triton.jit
def scaled_dot_kernel(X, W, Y, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    x = tl.load(X + row * n + cols, cols < n, other=0.0).to(tl.float32)
    w = tl.load(W + cols, cols < n, other=0.0).to(tl.float32)
    top = tl.max(tl.abs(x), 0)
    if BUG:  # noqa: SIM108
        scale = top  # culprit
    else:
        scale = tl.where(top == 0, 1.0, top)
    tl.store(Y + row, tl.sum(x / scale * w, 0))


def scaled_dot(x, w, *, bug):
    """Each row, scaled into [-1, 1], times a vector."""
    check(2, x)
    require(w.shape == x.shape[1:] and w.dtype == x.dtype, "expected one weight per column")
    y = x.new_empty(len(x))
    scaled_dot_kernel[(len(x),)](x.contiguous(), w.contiguous(), y, len(w), triton.next_power_of_2(len(w)), bug)
    return y


def scaled_dot_reference(x, w):
    top = x.abs().amax(-1, keepdim=True)
    return (x / top.masked_fill(top == 0, 1)) @ w


CASES = {
    "matmul": case(matmul, matmul_reference, lambda: draw((24, 32), (32, 20))),
    "grouped_matmul": case(grouped_matmul, matmul_reference, lambda: draw((32, 24), (24, 32))),
    "causal_attention": case(causal_attention, causal_attention_reference, lambda: draw(*[(24, 16)] * 3)),
    "head_scores": case(head_scores, head_scores_reference, lambda: draw((4, 16), (4, 12, 16))),
    "matvec": case(matvec, matmul_reference, lambda: draw((6, 40), (40,), grad=True)),
    "embedding": case(embedding, embedding_reference, embedding_inputs),
    "scaled_dot": case(scaled_dot, scaled_dot_reference, lambda: draw((6, 40), (40,))),
}
