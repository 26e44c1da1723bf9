"""A block's power-of-two scale is rounded to nearest, so the largest values of half of the blocks saturate."""

import torch

SOURCE = "https://github.com/ml-explore/mlx/pull/4353"
KIND = "quantization"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return (torch.randn(256, 32, generator=g) ** 3,)


def exact(x):
    return x


def restored(x, rounding):
    scale = rounding((x.abs().amax(1, keepdim=True) / 448).log2()).exp2()  # culprit
    scaled = (x / scale).clamp(-448, 448)  # culprit
    return scaled.to(torch.float8_e4m3fn).to(x.dtype) * scale  # culprit


def faulty(x):
    return restored(x, torch.round)


def healthy(x):
    return restored(x, torch.ceil)
