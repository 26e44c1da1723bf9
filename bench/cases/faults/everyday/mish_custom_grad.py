"""A hand-written Mish backward uses the closed form in exp(3x), which overflows for moderately large activations."""

import torch
import torch.nn.functional as F

KIND = "overflow"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(102)
    return ((12 * torch.randn(32, 64, generator=g)).requires_grad_(),)


def faulty(x):
    class Mish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            ctx.save_for_backward(z)
            return z * F.softplus(z).tanh()

        @staticmethod
        def backward(ctx, grad):
            (z,) = ctx.saved_tensors
            e = z.exp()
            omega = 4 * (z + 1) + 4 * e**2 + e**3 + e * (4 * z + 6)  # culprit
            delta = 2 * e + e**2 + 2
            return grad * e * omega / delta**2  # culprit

    return Mish.apply(x)


def healthy(x):
    return F.mish(x)
