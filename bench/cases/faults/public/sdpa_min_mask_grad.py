"""Rows masked wholly by the dtype's minimum swamp fused attention's saved log-sum-exp, inflating its gradients."""

import torch

SOURCE = "https://github.com/pytorch/pytorch/issues/109517"
KIND = "inaccurate_kernel"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(39)
    q, k, v = (torch.randn(2, 2, 48, 32, generator=g).requires_grad_() for _ in range(3))
    pos = torch.arange(48)
    padding = torch.tensor([0, 7])
    return q, k, v, ((pos > pos[:, None]) | (pos < padding[:, None, None]))[:, None]


def faulty(q, k, v, blocked):
    mask = torch.zeros_like(blocked, dtype=q.dtype)
    mask = mask.masked_fill(blocked, torch.finfo(q.dtype).min)  # culprit
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)  # culprit


def healthy(q, k, v, blocked):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return scores.masked_fill(blocked, torch.finfo(q.dtype).min).softmax(-1) @ v
