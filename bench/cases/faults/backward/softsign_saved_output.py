"""Softsign's derivative is written for its input, and is given its output."""

import torch

SOURCE = "https://github.com/apache/mxnet/issues/10868"
KIND = "wrong_gradient"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return ((2 * torch.randn(32, 128, generator=g)).bfloat16().requires_grad_(),)


def exact(x):
    return x / (1 + x.abs())


class Softsign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, keep_input):
        y = x / (1 + x.abs())
        ctx.save_for_backward(x if keep_input else y)  # culprit
        return y

    @staticmethod
    def backward(ctx, grad):  # culprit
        return grad / (1 + ctx.saved_tensors[0].abs()).square(), None  # culprit


def faulty(x):
    return Softsign.apply(x, False)  # culprit


def healthy(x):
    return Softsign.apply(x, True)
