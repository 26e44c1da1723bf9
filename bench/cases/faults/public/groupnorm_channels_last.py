"""The channels-last CPU group_norm kernel loses the variance of activations with a large mean."""

import torch

SOURCE = "https://github.com/pytorch/pytorch/issues/54293"
KIND = "inaccurate_kernel"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(8)
    return (30 + 0.1 * torch.randn(2, 32, 32, 32, generator=g),)


def faulty(x):
    x = x.contiguous(memory_format=torch.channels_last)
    return torch.nn.functional.group_norm(x, 8)  # culprit


def healthy(x):
    groups = x.contiguous().view(x.shape[0], 8, -1)
    centred = groups - groups.mean(-1, keepdim=True)
    return torch.nn.functional.group_norm(centred.view(x.shape), 8)
