"""A geometric mean of token probabilities takes the product first, which is a finite zero for the harder sentences."""

import torch

KIND = "underflow"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(126)
    hardness = torch.linspace(1, 4, 24)[:, None]
    return ((-hardness * torch.rand(24, 96, generator=g)).exp(),)


def faulty(probs):
    joint = probs.prod(-1)  # culprit
    return joint ** (1 / probs.shape[-1])


def healthy(probs):
    return probs.log().mean(-1).exp()
