"""A state-space model's expm1(a dt) / a is accurate, but its gradient in a subtracts two almost equal terms."""

import torch

KIND = "cancellation"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(131)
    rate = -0.01 - 0.02 * torch.rand(64, generator=g)
    return rate.requires_grad_(), 1e-4 + 4e-4 * torch.rand(64, generator=g)


def faulty(rate, dt):
    grown = torch.expm1(rate * dt)  # culprit
    return grown / rate  # culprit


def healthy(rate, dt):
    z = rate * dt
    return dt * (1 + z / 2 * (1 + z / 3 * (1 + z / 4)))
