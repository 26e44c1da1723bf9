"""The mean over an empty mask is 0 / 0 in any precision, and the program keeps it."""

import torch

SOURCE = None
KIND = "nan"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    mask = torch.rand(16, 12, generator=g) < 0.6
    mask[3] = False
    return torch.randn(16, 12, generator=g), mask


def exact(x, mask):
    return (x * mask).sum(1) / mask.sum(1).clamp_min(1)


def faulty(x, mask):
    return (x * mask).sum(1) / mask.sum(1)  # culprit


healthy = exact
