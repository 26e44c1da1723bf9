"""The phase of near-silent spectrogram bins is fine, but its backward divides by a squared magnitude that flushes."""

import torch

KIND = "underflow"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(105)
    level = torch.logspace(0, -3.9, 64)
    size = level * (1 + torch.rand(16, 64, generator=g))
    angle = 6 * torch.rand(16, 64, generator=g) - 3
    return (size * angle.cos()).half().requires_grad_(), (size * angle.sin()).half().requires_grad_()


def faulty(re, im):
    class Phase(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            return torch.atan2(y, x)

        @staticmethod
        def backward(ctx, grad):
            x, y = ctx.saved_tensors
            power = x * x + y * y  # culprit
            return -grad * y / power, grad * x / power

    return Phase.apply(re, im)


def healthy(re, im):
    scale = torch.exp2(-torch.maximum(re.abs(), im.abs()).detach().log2().floor())
    return torch.atan2(im * scale, re * scale)
