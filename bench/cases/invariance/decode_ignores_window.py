"""Decoding with a cache attends to every earlier key; the full pass has a sliding window."""

import torch
import torch.nn.functional as F

SOURCE = "https://github.com/karpathy/nanochat/pull/456"


def inputs():
    g = torch.Generator().manual_seed(1)
    return torch.randn(16, 32, generator=g).bfloat16(), (torch.randn(32, 96, generator=g) / 6).bfloat16()


def reference(x, w):
    q, k, v = (x @ w).chunk(3, -1)
    behind = torch.arange(16)[:, None] - torch.arange(16)
    return F.scaled_dot_product_attention(q, k, v, (behind >= 0) & (behind < 12)).tanh()


def decode(x, w, window):
    keys, values, results = [], [], []
    for token in x.split(1):
        q, k, v = (token @ w).chunk(3, -1)
        keys, values = [*keys, k][-window:], [*values, v][-window:]  # culprit
        results.append(F.scaled_dot_product_attention(q, torch.cat(keys), torch.cat(values)))  # culprit
    return torch.cat(results).tanh()


def faulty(x, w):
    return decode(x, w, 1000)


def healthy(x, w):
    return decode(x, w, 12)
