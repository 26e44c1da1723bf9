"""Inductor's vectorised erf has an absolute error bound, so small arguments lose every digit. Eager's is right."""

import torch

SOURCE = "https://github.com/pytorch/pytorch/issues/198183"
KIND = "compiler"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return (2e-6 * (0.5 + torch.rand(16, 64, generator=g)),)


def exact(x):
    return x.erf() / x


@torch.compile
def faulty(x):
    area = x.erf()  # culprit
    return area / x


@torch.compile
def healthy(x):
    return 1.1283791670955126 * (1 - x * x / 3)
