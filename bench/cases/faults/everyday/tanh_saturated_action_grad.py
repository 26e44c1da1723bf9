"""tanh's backward works from its rounded output, so the gradient of saturated actions is coarse or zero."""

import torch

KIND = "inaccurate_kernel"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(136)
    sign = 2 * torch.randint(0, 2, (64, 6), generator=g) - 1
    return ((sign * (3.5 + 2 * torch.rand(64, 6, generator=g))).half().requires_grad_(),)


def faulty(raw):
    action = raw.tanh()  # culprit
    return 2 * action


def healthy(raw):
    return 2 * raw.sign() * (1 - 2 * torch.sigmoid(-2 * raw.abs()))
