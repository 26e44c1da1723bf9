"""Inductor sums a variance in float32, where eager uses float64, so tiny values have none."""

import torch

SOURCE = "https://github.com/pytorch/pytorch/issues/197089"
KIND = "compiler"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return (1e-25 * torch.randn(16, 64, generator=g),)


def exact(x):
    return x.std(-1) * 1e25


@torch.compile
def faulty(x):
    spread = x.std(-1)  # culprit
    return spread * 1e25


@torch.compile
def healthy(x):
    return (x * 1e25).std(-1)
