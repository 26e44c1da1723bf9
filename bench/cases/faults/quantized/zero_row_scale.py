"""A row of zeros has the scale 0, and 0 / 0 goes into float8."""

import torch

SOURCE = "https://github.com/pytorch/ao/issues/3356"
KIND = "nan"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    x = torch.randn(64, 64, generator=g)
    x[60:] = 0
    return x, torch.randn(64, 32, generator=g)


def exact(x, w):
    return x @ w


def product(x, w, floor):
    scale = x.abs().amax(1, keepdim=True).clamp_min(floor) / 448  # culprit
    x8 = (x / scale).to(torch.float8_e4m3fn)  # culprit
    return (x8.to(x.dtype) * scale) @ w


def faulty(x, w):
    return product(x, w, 0.0)


def healthy(x, w):
    return product(x, w, 1e-12)
