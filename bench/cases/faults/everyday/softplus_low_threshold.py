"""A softplus with a lowered threshold switches to the identity early, so predicted scales above it are too small."""

import torch
import torch.nn.functional as F

KIND = "inaccurate_kernel"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(123)
    return torch.randn(64, 16, generator=g), 0.5 * torch.randn(16, 4, generator=g)


def faulty(x, weight):
    raw = x @ weight
    return F.softplus(raw, threshold=2)  # culprit


def healthy(x, weight):
    raw = x @ weight
    return torch.logaddexp(raw, torch.zeros_like(raw))
