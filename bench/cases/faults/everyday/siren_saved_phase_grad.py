"""A sine layer saves its phase in bf16 to spare memory, and the backward takes the cosine of the rounded value."""

import torch

KIND = "rounding"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(117)
    return ((2 * torch.randn(64, 32, generator=g)).requires_grad_(),)


def faulty(x):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            phase = 32 * z
            ctx.save_for_backward(phase.bfloat16())  # culprit
            return phase.sin()

        @staticmethod
        def backward(ctx, grad):
            (phase,) = ctx.saved_tensors
            return 32 * grad * phase.to(grad.dtype).cos()

    return Sine.apply(x)


def healthy(x):
    return (32 * x).sin()
