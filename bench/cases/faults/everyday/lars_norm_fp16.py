"""LARS squares small fp16 gradients for their norm; most squares flush to zero and the trust ratio is too large."""

import torch

KIND = "underflow"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(104)
    return (0.05 * torch.randn(8, 512, generator=g)).half(), (9e-5 * torch.randn(8, 512, generator=g)).half()


def faulty(weight, grad):
    squares = grad * grad  # culprit
    grad_norm = squares.sum(-1, keepdim=True).sqrt()
    trust = weight.norm(dim=-1, keepdim=True) / (grad_norm + 2**-20)
    return torch.where(grad_norm > 0, trust, 1.0) * grad


def healthy(weight, grad):
    grad_norm = torch.linalg.vector_norm(grad, dim=-1, keepdim=True)
    return weight.norm(dim=-1, keepdim=True) / (grad_norm + 2**-20) * grad
