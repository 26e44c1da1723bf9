"""Windowed energy as a difference of prefix sums loses a quiet passage that follows a loud one."""

import torch
import torch.nn.functional as F

KIND = "cancellation"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(110)
    audio = torch.randn(2, 2048, generator=g)
    audio[:, 1024:] *= 3e-3
    return (audio,)


def faulty(audio):
    prefix = F.pad(audio.square().cumsum(-1), (1, 0))
    energy = prefix[:, 16:] - prefix[:, :-16]  # culprit
    return 10 * (energy + 1e-10).log10()


def healthy(audio):
    return 10 * (audio.square().unfold(-1, 16, 1).sum(-1) + 1e-10).log10()
