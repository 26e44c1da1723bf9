"""Focal loss with gamma below 1 differentiates a power at 0 once a correct prediction saturates."""

import torch

SOURCE = "https://github.com/clcarwin/focal_loss_pytorch/issues/13"
KIND = "nan"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(32)
    logits = 2 * torch.randn(512, 10, generator=g)
    labels = torch.randint(0, 10, (512, 1), generator=g)
    logits.scatter_add_(1, labels, 24 * torch.rand(512, 1, generator=g))
    return logits.requires_grad_(), labels


def faulty(logits, labels):
    logp = logits.log_softmax(-1).gather(1, labels)
    miss = 1 - logp.exp()  # culprit
    focus = miss.pow(0.5)  # culprit
    return -focus * logp


def healthy(logits, labels):
    all_logp = logits.log_softmax(-1)
    log_miss = all_logp.scatter(1, labels, -torch.inf).logsumexp(-1, keepdim=True)
    return -(0.5 * log_miss).exp() * all_logp.gather(1, labels)
