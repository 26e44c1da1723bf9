"""A sharp soft threshold written as 1 / (1 + exp) gives the right zero when exp overflows, but a NaN gradient."""

import torch
import torch.nn.functional as F

KIND = "overflow"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(125)
    return (torch.randn(48, 32, generator=g).requires_grad_(),)


def faulty(distance):
    odds = torch.exp(64 * distance)  # culprit
    return 1 / (1 + odds)


def healthy(distance):
    return F.logsigmoid(-64 * distance).exp()
