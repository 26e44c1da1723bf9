"""BCE's backward floors p(1-p) at a fixed epsilon, so the most wrongly negative logits get almost no gradient."""

import torch

SOURCE = "https://github.com/pytorch/pytorch/issues/103316"
KIND = "inaccurate_kernel"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(40)
    logits = (8 * torch.randn(128, 64, generator=g) - 20).clamp(max=2)  # a rare-label head gone very negative
    labels = (torch.rand(128, 64, generator=g) < 0.05).float()
    return logits.requires_grad_(), labels


def faulty(logits, labels):
    p = logits.sigmoid()  # culprit
    return torch.nn.functional.binary_cross_entropy(p, labels, reduction="none")  # culprit


def healthy(logits, labels):
    return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
