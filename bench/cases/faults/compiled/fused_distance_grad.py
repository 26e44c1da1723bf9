"""The source's own fault, inside a fused backward: the distance of a point from itself has a NaN gradient."""

import torch

SOURCE = None
KIND = "nan"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return (torch.randn(24, 8, generator=g).requires_grad_(),)


def exact(x):
    eye = torch.eye(len(x), dtype=x.dtype)
    return ((x[:, None] - x).square().sum(-1) + eye).sqrt() * (1 - eye)


@torch.compile
def faulty(x):
    squares = (x[:, None] - x).square().sum(-1)
    distance = squares.sqrt()  # culprit
    return distance * (1 - torch.eye(len(x), dtype=x.dtype))


healthy = torch.compile(exact)
