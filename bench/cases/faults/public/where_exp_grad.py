"""exp overflows in the branch that where discards; the output is fine but the gradient is 0 * inf."""

import torch

SOURCE = "https://github.com/pytorch/pytorch/issues/68425"
KIND = "overflow"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(28)
    return ((30 * torch.randn(64, 128, generator=g)).requires_grad_(),)


def faulty(x):
    low = x.exp()  # culprit
    high = x + 1
    return torch.where(x > 0, high, low)  # culprit


def healthy(x):
    low = x.clamp(max=0).exp()
    return torch.where(x > 0, x + 1, low)
