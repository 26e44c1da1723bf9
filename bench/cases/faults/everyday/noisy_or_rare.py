"""A noisy-or over many rare events loses each probability when it is subtracted from one."""

import torch

KIND = "absorption"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(113)
    return (10 ** (-9 + 2 * torch.rand(32, 200, generator=g)),)


def faulty(p):
    miss = 1 - p  # culprit
    return 1 - miss.prod(-1)  # culprit


def healthy(p):
    return -torch.expm1(torch.log1p(-p).sum(-1))
