"""In fp16 both Adam's second moment and its 1e-8 epsilon underflow, so the first step divides by zero."""

import torch

SOURCE = "https://github.com/afiaka87/glide-finetune/issues/5"
KIND = "underflow"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(23)
    return (0.05 * torch.randn(64, 64, generator=g)).half(), (3e-3 * torch.randn(64, 64, generator=g)).half()


def faulty(weight, grad):
    first = grad * 0.1
    second = torch.zeros_like(grad).addcmul_(grad, grad, value=0.001)  # culprit
    spread = second.sqrt() / 0.001**0.5
    spread = spread + 1e-8  # culprit
    return weight.addcdiv(first, spread, value=-1e-3 / 0.1)  # culprit


def healthy(weight, grad):
    wide = torch.promote_types(weight.dtype, torch.float32)
    grad = grad.to(wide)
    first = grad * 0.1
    second = torch.zeros_like(grad).addcmul_(grad, grad, value=0.001)
    spread = second.sqrt() / 0.001**0.5 + 1e-8
    return weight.to(wide).addcdiv(first, spread, value=-1e-3 / 0.1).to(weight.dtype)
