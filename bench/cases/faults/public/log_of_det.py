"""The determinant of a flow's mixing matrix underflows float32 before its log is taken."""

import torch

SOURCE = "https://github.com/chaiyujin/glow-pytorch/issues/7"
KIND = "underflow"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(25)
    basis = torch.linalg.qr(torch.randn(4, 96, 96, generator=g)).Q
    return (basis * (0.15 + 0.25 * torch.rand(4, 1, 96, generator=g)),)


def faulty(weight):
    det = torch.linalg.det(weight)  # culprit
    return det.abs().log()  # culprit


def healthy(weight):
    return torch.linalg.slogdet(weight).logabsdet
