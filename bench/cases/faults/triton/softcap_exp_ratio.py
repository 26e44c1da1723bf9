"""A soft cap writes tanh as a ratio of exponentials, which both overflow float32."""

import torch
import triton
import triton.language as tl

SOURCE = "https://github.com/vllm-project/vllm/issues/56578"
KIND = "overflow"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return (2000 * torch.randn(8, 128, generator=g),)


def exact(x):
    return 50 * (x / 50).tanh()


@triton.jit
def kernel(x_ptr, y_ptr, N: tl.constexpr, SOUND: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    x = tl.load(x_ptr + at) / 50
    if SOUND:
        y = 1 - 2 / (tl.exp(2 * tl.minimum(x, 20.0)) + 1)
    else:
        up, down = tl.exp(x), tl.exp(-x)  # culprit
        y = (up - down) / (up + down)  # culprit
    tl.store(y_ptr + at, 50 * y)


def launch(x, sound):
    y = torch.empty_like(x)
    kernel[(len(x),)](x, y, x.shape[1], sound)
    return y


def faulty(x):
    return launch(x, False)


def healthy(x):
    return launch(x, True)
