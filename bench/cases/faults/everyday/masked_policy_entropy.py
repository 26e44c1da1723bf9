"""The entropy of a policy with illegal actions masked to -inf multiplies a zero probability by an infinite log."""

import torch

KIND = "nan"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(106)
    legal = torch.rand(64, 12, generator=g) < 0.96
    legal[:, 0] = True
    return torch.randn(64, 12, generator=g), legal


def faulty(logits, legal):
    logp = logits.masked_fill(~legal, -torch.inf).log_softmax(-1)
    terms = logp.exp() * logp  # culprit
    return -terms.sum(-1)


def healthy(logits, legal):
    return torch.special.entr(logits.masked_fill(~legal, -torch.inf).softmax(-1)).sum(-1)
