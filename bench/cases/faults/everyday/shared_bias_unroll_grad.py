"""A bf16 bias shared by every step of an unrolled decoder has its gradient added up in bf16, where it stops growing."""

import torch

KIND = "absorption"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(114)
    return torch.randn(640, 8, generator=g).bfloat16(), torch.randn(8, generator=g).bfloat16().requires_grad_()


def faulty(steps, bias):
    outs = []
    for h in steps:
        outs.append(h + bias)  # culprit
    return torch.stack(outs)


def healthy(steps, bias):
    return steps + bias
