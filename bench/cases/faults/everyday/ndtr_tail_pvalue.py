"""The normal CDF kernel has no relative accuracy in its lower tail, so small p-values come out in coarse steps."""

import torch

KIND = "inaccurate_kernel"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(121)
    return (4.2 + torch.rand(256, generator=g),)


def faulty(z):
    p = torch.special.ndtr(-z)  # culprit
    return -(2 * p).log10()


def healthy(z):
    return -torch.erfc(z * 0.5**0.5).log10()
