"""A bfloat16 uniform has 256 values, so an event of chance 0.0005 happens eight times too often."""

import torch

SOURCE = None
KIND = "rounding"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return ((0.0004 + 0.0002 * torch.rand(4, 1, generator=g)).bfloat16(),)


def exact(chance):
    return chance[:, 0]


def rate(chance, dtype):
    u = torch.rand(4, 1 << 20, dtype=dtype, generator=torch.Generator().manual_seed(2))  # culprit
    happened = u < chance  # culprit
    return happened.float().mean(1)


def faulty(chance):
    return rate(chance, chance.dtype)


def healthy(chance):
    return rate(chance, torch.float32)
