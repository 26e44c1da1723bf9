"""cdist's matrix-multiply route cancels for points that are close together but far from the origin."""

import torch

SOURCE = "https://github.com/pytorch/pytorch/issues/42479"
KIND = "cancellation"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(9)
    origin = torch.tensor([41000.0, 73000.0, 120.0])  # map coordinates in metres
    return origin + 30 * torch.randn(256, 3, generator=g), origin + 30 * torch.randn(200, 3, generator=g)


def faulty(a, b):
    return torch.cdist(a, b)  # culprit


def healthy(a, b):
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
