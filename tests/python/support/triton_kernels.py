"""Triton kernels for the tests. Without a GPU, conftest.py has turned the interpreter on."""

import torch
import triton
import triton.language as tl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AXIS = tl.constexpr(0)


@triton.jit
def mean_square(x, N: tl.constexpr, DTYPE: tl.constexpr):
    x = x.to(DTYPE)
    return tl.sum(x * x, AXIS) / N  # culprit


@triton.jit
def norm_kernel(x_ptr, y_ptr, N: tl.constexpr, DTYPE: tl.constexpr):
    places = tl.program_id(0) * N + tl.arange(0, N)
    x = tl.load(x_ptr + places)
    power = mean_square(x, N, DTYPE)
    tl.store(y_ptr + places, x * tl.rsqrt(power.to(tl.float32)))


def norm(x, dtype=tl.float32, kernel=norm_kernel):
    y = torch.empty_like(x)
    kernel[(len(x),)](x, y, x.shape[1], dtype)
    return y


@triton.jit
def standardise_kernel(x_ptr, N: tl.constexpr):
    places = tl.program_id(0) * N + tl.arange(0, N)
    x = tl.load(x_ptr + places)
    mean = tl.sum(x, 0) / N
    variance = tl.sum(x * x, 0) / N - mean * mean  # cancellation
    y = x / tl.sqrt(variance)  # nan
    tl.store(x_ptr + places, y)


@triton.jit
def sum_kernel(x_ptr, y_ptr, N: tl.constexpr):
    total = tl.zeros([2], tl.float16)
    for i in range(0, N, 2):
        total += tl.load(x_ptr + i + tl.arange(0, 2))  # culprit
    tl.store(y_ptr + tl.arange(0, 2), total)


@triton.jit
def square_kernel(x_ptr, y_ptr, z_ptr, N: tl.constexpr):
    places = tl.arange(0, N)
    x = tl.load(x_ptr + places).to(tl.float32)
    target = y_ptr + places
    tl.store(target, x * x)  # culprit
    tl.store(z_ptr + places, x)


@triton.jit
def wave_kernel(x_ptr, y_ptr, N: tl.constexpr):
    places = tl.arange(0, N)
    x = tl.load(x_ptr + places)
    position = (places + 6001).to(x.dtype)  # culprit
    tl.store(y_ptr + places, x * tl.cos(position.to(tl.float32)) + x)


@triton.jit
def add_into_kernel(x_ptr, y_ptr, N: tl.constexpr):
    tl.atomic_add(y_ptr + tl.arange(0, N), tl.load(x_ptr + tl.program_id(0) * N + tl.arange(0, N)))  # sum


@triton.jit
def first_half_kernel(x_ptr, y_ptr, N: tl.constexpr):
    places = tl.arange(0, N)
    tl.store(y_ptr + places, tl.load(x_ptr + places) * 3, mask=places < N // 2)


@triton.jit
def signal_kernel(x_ptr, flag_ptr):
    tl.atomic_add(flag_ptr, tl.load(x_ptr), scope="sys")


@triton.jit
def product_kernel(a_ptr, b_ptr, c_ptr, N: tl.constexpr):
    places = tl.arange(0, N)[:, None] * N + tl.arange(0, N)
    total = tl.dot(tl.load(a_ptr + places).to(tl.float16), tl.load(b_ptr + places).to(tl.float16))
    tl.store(c_ptr + places, total)


@triton.jit
def scale_kernel(x_ptr, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x_ptr + places, tl.load(x_ptr + places, mask=places < count) * 0.3, mask=places < count)


@triton.jit
def dropout_kernel(x_ptr, y_ptr, seed, N: tl.constexpr):
    places = tl.arange(0, N)
    tl.store(y_ptr + places, tl.where(tl.rand(seed, places) < 0.5, tl.load(x_ptr + places) * 2, 0.0))


@triton.jit
def assembly_kernel(x_ptr, N: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, N))
    if N < 0:  # the interpreter cannot run it
        x = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    tl.store(x_ptr + tl.arange(0, N), x)


@triton.jit
def shadowing_kernel(x_ptr, N: tl.constexpr):
    mean_square = tl.load(x_ptr + tl.arange(0, N))
    tl.store(x_ptr + tl.arange(0, N), mean_square * 0.3)
