"""One scale for a whole int8 tensor: an outlier channel leaves the others two or three levels."""

import torch

SOURCE = None
KIND = "quantization"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    x, w = torch.randn(64, 64, generator=g), torch.randn(64, 32, generator=g)
    x[:, 7] *= 150
    w[7] /= 150
    return x, w


def exact(x, w):
    return x @ w


def product(x, w, largest):
    scale = largest / 127  # culprit
    levels = (x / scale).round().clamp(-127, 127).to(torch.int8)  # culprit
    return (levels * scale) @ w


def faulty(x, w):
    return product(x, w, x.abs().max())  # culprit


def healthy(x, w):
    return product(x, w, x.abs().amax(0))
