"""Top-p keeps the tokens whose ascending cumulative mass exceeds 1 - p. For p = 0.001 that is 1 in bfloat16,
and none is kept."""

import torch

SOURCE = "https://github.com/ml-explore/mlx-lm/pull/1912"
KIND = "rounding"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    logits = 2 * torch.randn(8, 512, generator=g)
    return (logits.sort().values.bfloat16(),)


def nucleus(logits, top_p=1e-3):
    p = logits.softmax(-1)
    mass = p.cumsum(-1)  # culprit
    kept = mass > 1 - top_p  # culprit
    return p * kept


def exact(logits):
    return nucleus(logits)


def faulty(logits):
    return nucleus(logits)


def healthy(logits):
    return nucleus(logits.float())
