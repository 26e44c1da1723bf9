"""Probabilities are kept above the dtype's eps, which in bfloat16 is 0.0078: more than most of them."""

import torch

SOURCE = None
KIND = "rounding"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return ((2 * torch.randn(32, 500, generator=g)).bfloat16(),)


def exact(x):
    return x.log_softmax(-1)


def faulty(x):
    p = x.softmax(-1)
    p = p.clamp_min(torch.finfo(p.dtype).eps)  # culprit
    return p.log()


def healthy(x):
    p = x.softmax(-1)
    return p.clamp_min(torch.finfo(p.dtype).tiny).log()
