"""The derivative of sinc is inaccurate near zero, where a fractional-delay filter's centre tap sits."""

import torch

KIND = "inaccurate_kernel"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(122)
    return ((2e-4 * torch.randn(128, generator=g)).requires_grad_(), 0.5 + torch.rand(128, generator=g))


def faulty(delay, gain):
    tap = torch.sinc(delay)  # culprit
    return gain * tap


def healthy(delay, gain):
    s = (torch.pi * delay).square()
    return gain * (1 - s / 6 * (1 - s / 20))
