"""A small loss weight flushes the gradient in an fp16 head, though the layer below would scale it back up."""

import torch

KIND = "underflow"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(127)
    x = (200 * torch.rand(32, 16, generator=g)).half()
    return x, (0.1 * torch.rand(16, 8, generator=g)).half().requires_grad_(), 0.02 * torch.rand(8, generator=g).half()


def faulty(x, weight, gain):
    hidden = x @ weight
    out = hidden * gain  # culprit
    return out.to(torch.promote_types(x.dtype, torch.float32)) * 4e-6  # culprit


def healthy(x, weight, gain):
    wide = torch.promote_types(x.dtype, torch.float32)
    return (x.to(wide) @ weight.to(wide)) * gain * 4e-6
