"""An affine layer recovers its input from its output, which cancels where the gain is far below the bias."""

import torch

KIND = "cancellation"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(111)
    gain = (0.002 + 0.004 * torch.rand(32, generator=g)).bfloat16()
    bias = (1 + torch.rand(32, generator=g)).bfloat16()
    return torch.randn(64, 32, generator=g).bfloat16(), gain.requires_grad_(), bias


def faulty(x, gain, bias):
    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h, w, b):
            out = torch.addcmul(b, h, w)
            ctx.save_for_backward(out, w, b)
            return out

        @staticmethod
        def backward(ctx, grad):
            out, w, b = ctx.saved_tensors
            h = (out - b) / w  # culprit
            return None, (grad * h).sum(0), None

    return Affine.apply(x, gain, bias)


def healthy(x, gain, bias):
    return x * gain + bias
