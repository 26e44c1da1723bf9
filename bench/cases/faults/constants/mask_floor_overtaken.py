"""Future positions get the score -100,000. Training has pushed a head's real scores below that, so it attends
to the future."""

import torch

SOURCE = "https://github.com/TransformerLensOrg/TransformerLens/pull/319"
KIND = "overflow"
STAGE = "forward"


def made(offset):
    g = torch.Generator().manual_seed(1)
    q, k, v = torch.randn(3, 24, 16, generator=g)
    q[:, 0], k[:, 0] = offset, -offset
    return q, k, v


def inputs():
    return made(700.0)


def benign_inputs():
    """The same drift, earlier: the scores are near -22,000."""
    return made(300.0)


def attend(q, k, v, floor):
    scores = q @ k.T / 4
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    scores = scores.masked_fill(future, floor)  # culprit
    return scores.softmax(-1) @ v


def exact(q, k, v):
    return attend(q, k, v, -torch.inf)


def faulty(q, k, v):
    return attend(q, k, v, -1e5)


def healthy(q, k, v):
    return attend(q, k, v, -torch.inf)
