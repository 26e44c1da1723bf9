"""The root of an almost white covariance is accurate, but eigh's backward divides by its tiny eigenvalue gaps."""

import torch

KIND = "ill_conditioned"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(120)
    noise = 1e-6 * torch.randn(16, 4, 4, generator=g)
    return ((2 * torch.eye(4) + noise + noise.mT).requires_grad_(),)


def faulty(cov):
    values, vectors = torch.linalg.eigh((cov + cov.mT) / 2)  # culprit
    return (vectors * values.sqrt()[:, None]) @ vectors.mT


def healthy(cov):
    eye = torch.eye(4, dtype=cov.dtype)
    y, z = (cov + cov.mT) / 4, eye
    for _ in range(3):
        step = (3 * eye - z @ y) / 2
        y, z = y @ step, step @ z
    return y * 2**0.5
