"""Rays that miss a sphere take the root of a negative number; the chord is cleaned but its gradient is not."""

import torch

KIND = "nan"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(128)
    return 1.5 * torch.rand(128, generator=g), torch.tensor([0.9, 1.2]).requires_grad_()


def faulty(offset, radius):
    gap = (radius[:, None] - offset) * (radius[:, None] + offset)
    half_chord = gap.sqrt()  # culprit
    return (2 * half_chord).nan_to_num(0.0)


def healthy(offset, radius):
    gap = (radius[:, None] - offset) * (radius[:, None] + offset)
    hit = gap > 0
    return 2 * torch.where(hit, gap, 1.0).sqrt() * hit
