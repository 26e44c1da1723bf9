"""The KL divergence between two nearly equal Gaussian policies is a sum of order-one terms that cancel."""

import torch

KIND = "cancellation"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(130)
    return 3e-4 * torch.randn(64, 6, generator=g), 2e-4 * torch.randn(64, 6, generator=g)


def faulty(shift, log_ratio):
    spread = log_ratio.exp() + shift.square()  # culprit
    excess = spread - 1 - log_ratio  # culprit
    return excess.sum(-1) / 2


def healthy(shift, log_ratio):
    excess = log_ratio.square() / 2 * (1 + log_ratio / 3 * (1 + log_ratio / 4))
    return (excess + shift.square()).sum(-1) / 2
