"""nanmean skips missing targets in the loss, but the square's backward spreads their NaN to the weights."""

import torch

KIND = "nan"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(108)
    target = 1 + 5 * torch.rand(64, 3, generator=g)
    target[::9, 1] = -999  # the sensor's code for no reading
    return torch.randn(64, 8, generator=g), (0.3 * torch.randn(8, 3, generator=g)).requires_grad_(), target


def faulty(x, weight, target):
    log_target = target.log()  # culprit
    loss = (x @ weight - log_target).square()  # culprit
    return loss.nanmean(0)


def healthy(x, weight, target):
    seen = target > 0
    residual = x @ weight - torch.where(seen, target, 1.0).log()
    return (residual.square() * seen).sum(0) / seen.sum(0)
