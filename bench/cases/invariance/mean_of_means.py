"""Accumulation averages each part's mean loss, though the parts have different numbers of labels."""

import torch
import torch.nn.functional as F

SOURCE = "https://github.com/linkedin/Liger-Kernel/pull/322"


def inputs():
    g = torch.Generator().manual_seed(1)
    labels = torch.randint(10, (48,), generator=g)
    labels[3:12] = -100
    return torch.randn(48, 16, generator=g).bfloat16(), torch.randn(16, 10, generator=g).bfloat16(), labels


def reference(x, w, labels):
    w = w.detach().requires_grad_()
    F.cross_entropy(x @ w, labels).backward()
    return w.grad


def accumulated(x, w, labels, by_part):
    w = w.detach().requires_grad_()
    for rows, own in zip(x.chunk(4), labels.chunk(4), strict=False):
        total = F.cross_entropy(rows @ w, own, reduction="sum")  # culprit
        count = 4 * (own >= 0).sum() if by_part else (labels >= 0).sum()  # culprit
        (total / count).backward()  # culprit
    return w.grad


def faulty(x, w, labels):
    return accumulated(x, w, labels, True)


def healthy(x, w, labels):
    return accumulated(x, w, labels, False)
