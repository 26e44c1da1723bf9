"""Adam's bias correction uses a beta2 of 0.995 stored in bf16, which changes its distance from one by a fifth."""

import torch

KIND = "rounding"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(115)
    m = (0.01 * torch.randn(16, 64, generator=g)).bfloat16()
    return m, (1e-5 + 1e-4 * torch.rand(16, 64, generator=g)).bfloat16()


def faulty(m, v):
    beta2 = torch.tensor(0.995, dtype=v.dtype)  # culprit
    correction = 1 - beta2**10  # culprit
    return m / (v / correction).sqrt()


def healthy(m, v):
    correction = 1 - 0.995**10
    return m / (v / correction).sqrt()
