"""Integer Unix timestamps are cast to float32 before the hourly phase is taken, which moves them by up to a minute."""

import torch

KIND = "rounding"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(134)
    return 1_700_000_000 + torch.randint(0, 86400, (128,), generator=g), torch.randn(2, 8, generator=g)


def faulty(stamps, weight):
    seconds = stamps.to(weight.dtype)  # culprit
    phase = (seconds % 3600 - 1800) * (torch.pi / 1800)
    return torch.stack([phase.sin(), phase.cos()], -1) @ weight


def healthy(stamps, weight):
    phase = (stamps % 3600 - 1800).to(weight.dtype) * (torch.pi / 1800)
    return torch.stack([phase.sin(), phase.cos()], -1) @ weight
