"""A Dice score's denominator passes 65504 in fp16 on large masks, and those images score a finite zero."""

import torch

KIND = "overflow"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(100)
    mask = (torch.rand(4, 256, 256, generator=g) < torch.tensor([0.1, 0.3, 0.6, 0.8])[:, None, None]).float()
    prob = (4 * mask - 2 + torch.randn(4, 256, 256, generator=g)).sigmoid()
    return prob.half(), mask.half()


def faulty(prob, mask):
    overlap = (prob * mask).sum((1, 2))
    total = prob.sum((1, 2)) + mask.sum((1, 2))  # culprit
    return 2 * (overlap / total)


def healthy(prob, mask):
    overlap = (prob * mask).mean((1, 2))
    return 2 * overlap / (prob + mask).mean((1, 2))
