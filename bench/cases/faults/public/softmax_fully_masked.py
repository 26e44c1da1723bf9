"""Causal plus padding masks leave some queries with no key, and softmax over only -inf is NaN."""

import torch

SOURCE = "https://github.com/pytorch/pytorch/issues/41508"
KIND = "nan"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(24)
    pos = torch.arange(48)
    padding = torch.tensor([0, 5, 0, 11])
    blocked = (pos > pos[:, None]) | (pos < padding[:, None, None])
    return torch.randn(4, 48, 48, generator=g), torch.randn(4, 48, 32, generator=g), blocked


def faulty(scores, values, blocked):
    scores = scores.masked_fill(blocked, -torch.inf)  # culprit
    weights = scores.softmax(-1)  # culprit
    return weights @ values


def healthy(scores, values, blocked):
    empty = blocked.all(-1, keepdim=True)
    weights = scores.masked_fill(blocked & ~empty, -torch.inf).softmax(-1)
    return weights.masked_fill(empty, 0) @ values
