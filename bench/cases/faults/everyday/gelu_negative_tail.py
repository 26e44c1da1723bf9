"""The GELU kernel loses its negative tail, and the L2 normalisation that follows magnifies the loss for dead tokens."""

import torch
import torch.nn.functional as F

KIND = "inaccurate_kernel"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(137)
    x = torch.randn(32, 24, generator=g)
    x[::4] = -4.8 - 0.6 * torch.rand(8, 24, generator=g)
    return (x,)


def faulty(x):
    h = F.gelu(x)  # culprit
    return F.normalize(h, dim=-1)


def healthy(x):
    h = x * torch.erfc(-x * 0.5**0.5) / 2
    return F.normalize(h, dim=-1)
