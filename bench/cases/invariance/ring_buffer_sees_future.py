"""A prefill longer than the ring buffer overwrites early keys with later tokens', which early queries then read."""

import torch
import torch.nn.functional as F

SOURCE = "https://github.com/Lightning-AI/litgpt/issues/2182"


def inputs():
    g = torch.Generator().manual_seed(1)
    return torch.randint(50, (8,), generator=g), torch.arange(10, 14)


def prefill(ids, later, size):
    table = torch.randn(50, 16, generator=torch.Generator().manual_seed(2), dtype=torch.get_default_dtype())
    h = F.embedding(torch.cat([ids, later]), table)
    cache = h.new_zeros(size, 16)
    for position, row in enumerate(h):
        cache[position % size] = row  # culprit
    return F.scaled_dot_product_attention(h, cache, cache, torch.ones(12, size, dtype=torch.bool).tril())[:8]  # culprit


def faulty(ids, later):
    return prefill(ids, later, 8)


def healthy(ids, later):
    return prefill(ids, later, 12)
