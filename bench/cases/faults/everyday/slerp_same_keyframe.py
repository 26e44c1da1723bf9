"""Spherical interpolation divides zero by zero where two consecutive keyframes are the same."""

import torch
import torch.nn.functional as F

KIND = "nan"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(107)
    a = F.normalize(torch.randn(96, 4, generator=g), dim=-1)
    b = F.normalize(a + 0.4 * torch.randn(96, 4, generator=g), dim=-1)
    b[::16] = a[::16]
    return a, b, torch.rand(96, 1, generator=g)


def faulty(a, b, t):
    angle = 2 * torch.atan2((a - b).norm(dim=-1, keepdim=True), (a + b).norm(dim=-1, keepdim=True))
    blend = ((1 - t) * angle).sin() * a + (t * angle).sin() * b
    return blend / angle.sin()  # culprit


def healthy(a, b, t):
    turn = 2 * torch.atan2((a - b).norm(dim=-1, keepdim=True), (a + b).norm(dim=-1, keepdim=True)) / torch.pi
    return ((1 - t) * ((1 - t) * turn).sinc() * a + t * (t * turn).sinc() * b) / turn.sinc()
