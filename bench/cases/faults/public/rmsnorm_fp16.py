"""Squaring an outlier channel overflows fp16 inside RMSNorm, and the token comes out as finite zeros."""

import torch

SOURCE = "https://github.com/pytorch/pytorch/pull/133085"
KIND = "overflow"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(11)
    x = 2 * torch.randn(64, 512, generator=g)
    x[::16, 77] = 600 + 400 * torch.rand(4, generator=g)  # a few tokens with one huge channel
    return x.half(), (1 + 0.1 * torch.randn(512, generator=g)).half()


def faulty(x, gain):
    squares = x.pow(2)  # culprit
    power = squares.mean(-1, keepdim=True)
    scale = (power + 1e-6).rsqrt()
    return x * scale * gain


def healthy(x, gain):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scale = (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
    return (wide * scale).to(x.dtype) * gain
