"""Decoupled weight decay applied in place to bf16 weights is below half a spacing at every step and does nothing."""

import torch

KIND = "absorption"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(132)
    return (torch.randn(16, 32, generator=g).bfloat16(),)


def faulty(weight):
    weight = weight.clone()
    for _ in range(200):
        weight.add_(weight, alpha=-1e-3)  # culprit
    return weight


def healthy(weight):
    return weight * (1 - 1e-3) ** 200
