"""A quadratic trend fitted by normal equations on raw day numbers squares an already large condition number."""

import torch

KIND = "ill_conditioned"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(118)
    day = 300 + 40 * torch.rand(64, generator=g)
    return day, 2 + 0.004 * (day - 315).square() + 0.1 * torch.randn(64, generator=g)


def faulty(day, y):
    design = torch.stack([torch.ones_like(day), day, day * day], 1)
    gram = design.T @ design  # culprit
    coef = torch.linalg.solve(gram, design.T @ y)  # culprit
    return design @ coef


def healthy(day, y):
    t = (day - 320) / 16
    q = torch.linalg.qr(torch.stack([torch.ones_like(t), t, t * t], 1)).Q
    return q @ (q.T @ y)
