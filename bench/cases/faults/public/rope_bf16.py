"""Rotary angles are formed in bf16, so late positions are rotated by the wrong angle."""

import torch

SOURCE = "https://github.com/EleutherAI/gpt-neox/issues/1003"
KIND = "rounding"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return (torch.randn(2048, 64, generator=g).bfloat16(),)


def faulty(q):
    n, d = q.shape
    wide = torch.promote_types(q.dtype, torch.float32)
    rates = 10000.0 ** (-torch.arange(0, d, 2, dtype=wide) / d)
    rates = rates.to(q.dtype)  # culprit
    pos = torch.arange(n).to(q.dtype)  # culprit
    angle = torch.outer(pos, rates)  # culprit
    c = angle.cos()
    s = angle.sin()
    a, b = q.chunk(2, -1)
    return torch.cat([a * c - b * s, b * c + a * s], -1)


def healthy(q):
    n, d = q.shape
    wide = torch.promote_types(q.dtype, torch.float32)
    rates = 10000.0 ** (-torch.arange(0, d, 2, dtype=wide) / d)
    angle = torch.outer(torch.arange(n, dtype=wide), rates)
    c = angle.cos().to(q.dtype)
    s = angle.sin().to(q.dtype)
    a, b = q.chunk(2, -1)
    return torch.cat([a * c - b * s, b * c + a * s], -1)
