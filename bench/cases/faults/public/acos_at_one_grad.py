"""A squared rotation-angle loss differentiates acos at exactly 1 wherever the residual is the identity."""

import torch

SOURCE = "https://github.com/pytorch/pytorch/issues/4605"
KIND = "nan"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(29)
    quats = 0.4 * torch.randn(1024, 4, generator=g)
    quats[:, 0] = 1
    quats[::24, 1:] = 0  # joints still at their rest pose
    return (quats.requires_grad_(),)


def faulty(quats):
    cosine = quats[:, 0] / quats.norm(dim=-1)
    half_angle = cosine.acos()  # culprit
    return (2 * half_angle).square()


def healthy(quats):
    half_angle = torch.atan2(quats[:, 1:].norm(dim=-1), quats[:, 0])
    return (2 * half_angle).square()
