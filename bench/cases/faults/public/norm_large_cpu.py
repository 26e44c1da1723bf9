"""The CPU float32 norm kernel sums naively and comes out low on a gradient of tens of millions of elements."""

import torch

SOURCE = "https://github.com/pytorch/pytorch/issues/68326"
KIND = "inaccurate_kernel"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(17)
    return (torch.randn(32000, 768, generator=g).mul_(1e-3),)


def faulty(grad):
    return torch.linalg.vector_norm(grad)  # culprit


def healthy(grad):
    return grad.square().sum().sqrt()
