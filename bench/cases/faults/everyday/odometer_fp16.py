"""Path length integrated step by step in fp16 stalls once each step is below half a spacing of the total."""

import torch

KIND = "absorption"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(112)
    return ((0.5 + torch.rand(300, 16, generator=g)).half(), (300 + 300 * torch.rand(16, generator=g)).half())


def faulty(speed, start):
    distance = start
    for v in speed:
        distance = distance + 0.125 * v  # culprit
    return distance


def healthy(speed, start):
    return start + 0.125 * speed.sum(0)
