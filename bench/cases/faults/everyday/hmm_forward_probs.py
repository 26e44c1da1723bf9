"""An HMM's forward pass multiplies raw probabilities until every state reaches zero, so the likelihood is -inf."""

import torch

KIND = "underflow"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(103)
    return torch.randn(6, 6, generator=g).softmax(-1), 0.02 + 0.2 * torch.rand(70, 4, 6, generator=g)


def faulty(trans, emit):
    alpha = emit[0] / 6
    for e in emit[1:]:
        alpha = (alpha @ trans) * e  # culprit
    return alpha.sum(-1).log()


def healthy(trans, emit):
    alpha, logs = emit[0] / 6, []
    for e in emit[1:]:
        scale = alpha.sum(-1, keepdim=True)
        logs.append(scale[:, 0].log())
        alpha = (alpha / scale @ trans) * e
    return torch.stack(logs).sum(0) + alpha.sum(-1).log()
