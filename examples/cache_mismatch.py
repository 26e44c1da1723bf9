"""Decodes with a cache that has forgotten the model's sliding window."""

import freebench
import torch
import torch.nn.functional as F

torch.manual_seed(0)
x, w = torch.randn(16, 32).bfloat16(), (torch.randn(32, 96) / 6).bfloat16()


def full_pass():
    q, k, v = (x @ w).chunk(3, -1)
    behind = torch.arange(16)[:, None] - torch.arange(16)
    return F.scaled_dot_product_attention(q, k, v, (behind >= 0) & (behind < 12))


def decode(window):
    keys, values, results = [], [], []
    for token in x.split(1):
        q, k, v = (token @ w).chunk(3, -1)
        keys, values = [*keys, k][-window:], [*values, v][-window:]
        results.append(F.scaled_dot_product_attention(q, torch.cat(keys), torch.cat(values)))
    return torch.cat(results)


freebench.same(full_pass, lambda: decode(window=16))
