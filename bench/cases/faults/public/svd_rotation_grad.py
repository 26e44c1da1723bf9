"""Projecting near-rotations by SVD divides by the gaps between almost equal singular values in backward."""

import torch

SOURCE = "https://github.com/hassony2/manopth/issues/32"
KIND = "ill_conditioned"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(31)
    axis = torch.randn(256, 3, 3, generator=g, dtype=torch.float64)
    rotations = torch.linalg.matrix_exp(axis - axis.mT).float()
    return ((rotations + 1e-5 * torch.randn(256, 3, 3, generator=g)).requires_grad_(),)


def faulty(m):
    u, _, vh = torch.linalg.svd(m)  # culprit
    return u @ vh


def healthy(m):
    for _ in range(3):  # Newton-Schulz reaches the same polar factor without singular vectors
        m = 1.5 * m - 0.5 * m @ (m.mT @ m)
    return m
