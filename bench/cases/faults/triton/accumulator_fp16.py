"""A reduction keeps its running sum in float16, a dtype that the kernel's source spells."""

import torch
import triton
import triton.language as tl

SOURCE = "https://github.com/linkedin/Liger-Kernel/pull/1309"
KIND = "absorption"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return ((1 + 0.1 * torch.rand(2, 4096, generator=g)).half(),)


def exact(x):
    return x.sum(-1)


@triton.jit
def kernel(x_ptr, y_ptr, N: tl.constexpr, SOUND: tl.constexpr):
    if SOUND:  # noqa: SIM108
        total = tl.zeros([2], tl.float32)
    else:
        total = tl.zeros([2], tl.float16)  # culprit
    for i in range(0, N, 2):
        total += tl.load(x_ptr + tl.program_id(0) * N + i + tl.arange(0, 2)).to(total.dtype)  # culprit
    tl.store(y_ptr + tl.program_id(0), tl.sum(total, 0))


def launch(x, sound):
    y = x.new_empty(len(x))
    kernel[(len(x),)](x, y, x.shape[1], sound)
    return y


def faulty(x):
    return launch(x, False)


def healthy(x):
    return launch(x, True)
