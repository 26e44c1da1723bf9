"""Classical Gram-Schmidt loses orthogonality on nearly parallel feature vectors."""

import torch

KIND = "ill_conditioned"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(119)
    return (torch.randn(1, 48, generator=g) + 1e-3 * torch.randn(8, 48, generator=g),)


def faulty(rows):
    basis = rows[:1] / rows[0].norm()
    for v in rows[1:]:
        weights = basis @ v  # culprit
        rest = v - weights @ basis  # culprit
        basis = torch.cat([basis, (rest / rest.norm())[None]])
    return basis


def healthy(rows):
    shifted = torch.cat([rows[:1], rows[1:] - rows[:1]])
    q, r = torch.linalg.qr(shifted.T)
    return (q * r.diagonal().sign()).T
