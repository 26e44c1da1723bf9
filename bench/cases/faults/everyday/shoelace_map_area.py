"""The shoelace formula subtracts huge cross products for small building footprints given in map coordinates."""

import torch

KIND = "cancellation"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(109)
    angle = torch.arange(8) * torch.pi / 4
    radius = 6 + 4 * torch.rand(48, 8, generator=g)
    return 52000 + radius * angle.cos(), 31000 + radius * angle.sin()


def faulty(x, y):
    forward, back = x * y.roll(-1, 1), y * x.roll(-1, 1)
    cross = forward - back  # culprit
    return cross.sum(1) / 2  # culprit


def healthy(x, y):
    x, y = x - x[:, :1], y - y[:, :1]
    return (x * y.roll(-1, 1) - y * x.roll(-1, 1)).sum(1) / 2
