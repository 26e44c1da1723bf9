"""A fused cross entropy keeps its gradient from forward, and scales every row by the first row's cotangent."""

import torch

SOURCE = "https://github.com/linkedin/Liger-Kernel/issues/968"
KIND = "wrong_gradient"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return (
        torch.randn(64, 100, generator=g).requires_grad_(),
        torch.randint(100, (64,), generator=g),
        torch.rand(64, generator=g),
    )


def exact(logits, labels, weights):
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none") * weights


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, by_row):
        ctx.by_row = by_row
        ctx.save_for_backward(logits.softmax(-1) - torch.nn.functional.one_hot(labels, logits.shape[1]))
        return logits.logsumexp(-1) - logits.gather(1, labels[:, None])[:, 0]

    @staticmethod
    def backward(ctx, grad):  # culprit
        scale = grad[:, None] if ctx.by_row else grad[0]  # culprit
        return ctx.saved_tensors[0] * scale, None, None  # culprit


def faulty(logits, labels, weights):
    return Fused.apply(logits, labels, False) * weights  # culprit


def healthy(logits, labels, weights):
    return Fused.apply(logits, labels, True) * weights
