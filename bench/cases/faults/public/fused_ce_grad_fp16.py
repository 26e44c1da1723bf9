"""A fused cross-entropy stores its token-averaged gradient in fp16 before the loss scale arrives, flushing
small entries."""

import torch

SOURCE = "https://github.com/linkedin/Liger-Kernel/issues/512"
KIND = "underflow"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(37)
    logits = torch.randn(32, 2048, generator=g).half()  # one chunk of a 32768-token batch
    return logits.requires_grad_(), torch.randint(0, 2048, (32, 1), generator=g)


def faulty(logits, labels):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z, y):
            logp = z.to(torch.promote_types(z.dtype, torch.float32)).log_softmax(-1)
            slope = logp.exp().scatter_add(1, y, -torch.ones_like(y, dtype=logp.dtype)) / 32768
            stored = slope.to(z.dtype)  # culprit
            ctx.save_for_backward(stored)
            return -logp.gather(1, y) / 32768

        @staticmethod
        def backward(ctx, grad):
            (stored,) = ctx.saved_tensors
            return (grad * stored).to(stored.dtype), None

    return Fused.apply(logits, labels) * 16384  # the loss scale


def healthy(logits, labels):
    logp = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    return -logp.gather(1, labels) / 32768 * 16384
