"""Attention scores overflow fp16 in the query-key product, before the scale that would have brought them into range."""

import torch

KIND = "overflow"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(124)
    keys = 36 * torch.randn(2, 24, 64, generator=g)
    queries = keys + torch.randn(2, 24, 64, generator=g)
    return queries.half(), keys.half(), torch.randn(2, 24, 16, generator=g).half()


def faulty(q, k, v):
    scores = q @ k.mT  # culprit
    return (scores / 8).softmax(-1) @ v


def healthy(q, k, v):
    return ((q / 8) @ k.mT).softmax(-1) @ v
