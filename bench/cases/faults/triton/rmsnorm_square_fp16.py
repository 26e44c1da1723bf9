"""An RMSNorm kernel squares float16 values before it widens them."""

import torch
import triton
import triton.language as tl

SOURCE = "https://github.com/ROCm/triton/pull/633"
KIND = "overflow"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    x = torch.randn(8, 128, generator=g)
    x[:, 5] = 400
    return (x.half(),)


def exact(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


@triton.jit
def kernel(x_ptr, y_ptr, N: tl.constexpr, SOUND: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    x = tl.load(x_ptr + at)
    if SOUND:
        x = x.to(tl.float32)
    squares = x * x  # culprit
    mean = tl.sum(squares.to(tl.float32), 0) / N
    tl.store(y_ptr + at, x / tl.sqrt(mean + 1e-6))


def launch(x, sound):
    y = torch.empty_like(x)
    kernel[(len(x),)](x, y, x.shape[1], sound)
    return y


def faulty(x):
    return launch(x, False)


def healthy(x):
    return launch(x, True)
