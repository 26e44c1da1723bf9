"""Delayed scaling uses an earlier step's largest value, so this step's values saturate."""

import torch

SOURCE = "https://github.com/meta-pytorch/float8_experimental/pull/33"
KIND = "quantization"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return 5 * torch.randn(64, 64, generator=g), torch.randn(64, 32, generator=g)


def exact(x, w):
    return x @ w


def product(x, w, largest):
    x_scale, w_scale = largest / 448, w.abs().max() / 448
    scaled = (x / x_scale).clamp(-448, 448)  # culprit
    x8 = scaled.to(torch.float8_e4m3fn)  # culprit
    w8 = (w / w_scale).to(torch.float8_e4m3fn)
    return torch._scaled_mm(x8, w8.T.contiguous().T, x_scale, w_scale, out_dtype=torch.float32)


def faulty(x, w):
    return product(x, w, torch.tensor(3.5))  # culprit


def healthy(x, w):
    return product(x, w, x.abs().max())
