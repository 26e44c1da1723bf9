"""softmax underflows to 0 for classes that are not the label; the loss is fine but log's gradient is 0/0."""

import torch

SOURCE = "https://github.com/pytorch/pytorch/issues/1620"
KIND = "underflow"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(27)
    logits = 20 * torch.randn(128, 100, generator=g)
    labels = logits.topk(4, -1).indices.gather(1, torch.randint(0, 4, (128, 1), generator=g))
    return logits.requires_grad_(), labels


def faulty(logits, labels):
    p = logits.softmax(-1)  # culprit
    logp = p.log()  # culprit
    return -logp.gather(1, labels)


def healthy(logits, labels):
    return -logits.log_softmax(-1).gather(1, labels)
