"""A masked max shifts valid entries up by a big constant and back down, and the shift swallows their low bits."""

import torch

KIND = "absorption"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(133)
    valid = torch.rand(16, 20, 1, generator=g) < 0.7
    valid[:, 0] = True
    return torch.randn(16, 20, 12, generator=g), valid


def faulty(tokens, valid):
    lifted = tokens + 1e7 * valid.to(tokens.dtype)  # culprit
    return lifted.amax(1) - 1e7  # culprit


def healthy(tokens, valid):
    return tokens.masked_fill(~valid, -torch.inf).amax(1)
