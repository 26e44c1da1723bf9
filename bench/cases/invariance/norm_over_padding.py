"""A group norm takes its statistics over time, padded frames included."""

import torch
import torch.nn.functional as F

SOURCE = "https://github.com/pytorch/audio/issues/2242"


def inputs():
    g = torch.Generator().manual_seed(1)
    return torch.randn(1, 8, 40, generator=g), torch.randn(1, 8, 10, generator=g)


def faulty(x, padding):
    h = torch.cat([x, padding], -1).tanh()
    h = F.group_norm(h, 8)  # culprit
    return F.gelu(h)[..., :40]


def healthy(x, padding):
    h = torch.cat([x, padding], -1).tanh()
    h = F.layer_norm(h.mT, (8,)).mT
    return F.gelu(h)[..., :40]
