"""A norm layer's variance as mean of squares minus squared mean cancels when the mean is large."""

import torch

SOURCE = "https://github.com/pytorch/pytorch/issues/40302"
KIND = "cancellation"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(7)
    return (80 + 0.04 * torch.randn(64, 1024, generator=g),)


def faulty(x):
    mean = x.mean(-1)
    mean_of_squares = x.square().mean(-1)
    squared_mean = mean.square()
    var = mean_of_squares - squared_mean  # culprit
    return (var.clamp_min(0) + 1e-5).rsqrt()


def healthy(x):
    var = x.var(-1, correction=0)
    return (var + 1e-5).rsqrt()
