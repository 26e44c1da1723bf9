"""Attention masks the padding, and the depthwise convolution before it does not."""

import torch
import torch.nn.functional as F

SOURCE = "https://github.com/pytorch/audio/issues/4205"


def inputs():
    g = torch.Generator().manual_seed(1)
    return torch.randn(20, 16, generator=g).bfloat16(), torch.randn(6, 16, generator=g).bfloat16()


def block(x, padding, zeroed):
    kernel = torch.linspace(-1, 1, 80).sin().view(16, 1, 5).to(x.dtype)
    real = torch.arange(26) < 20
    h = F.layer_norm(torch.cat([x, padding]), (16,))
    h = h * real[:, None] if zeroed else h
    h = F.conv1d(h.T, kernel, padding=2, groups=16).T  # culprit
    return F.scaled_dot_product_attention(h, h, h, real.expand(26, 26))[:20]


def faulty(x, padding):
    return block(x, padding, False)


def healthy(x, padding):
    return block(x, padding, True)
