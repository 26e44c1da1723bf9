"""One layer of the token-by-token path has another eps. The bug is smaller than bfloat16's noise."""

import torch
import torch.nn.functional as F

SOURCE = None


def inputs():
    g = torch.Generator().manual_seed(1)
    return (0.1 * torch.randn(8, 64, generator=g)).bfloat16(), (torch.randn(3, 64, 64, generator=g) / 80).bfloat16()


def reference(x, weights):
    for w in weights:
        x = x + F.gelu(F.rms_norm(x, (64,), eps=1e-6) @ w)
    return x


def decode(tokens, weights, eps):
    results = []
    for x in tokens.split(1):
        for w, e in zip(weights, eps, strict=False):
            scale = (x.square().mean(-1, keepdim=True) + e).rsqrt()  # culprit
            h = x * scale  # culprit
            x = x + F.gelu(h @ w)
        results.append(x)
    return torch.cat(results)


def faulty(x, weights):
    return decode(x, weights, (1e-6, 1e-5, 1e-6))


def healthy(x, weights):
    return decode(x, weights, (1e-6, 1e-6, 1e-6))
