"""A sliding-window cache shifts one token too soon, when it first fills. It loses its oldest key and takes in
an empty slot."""

import torch

SOURCE = "https://github.com/huggingface/transformers/issues/37574"
WINDOW = 8


def inputs():
    g = torch.Generator().manual_seed(1)
    return tuple(torch.randn(3, 14, 16, generator=g).bfloat16())


def reference(q, k, v):
    age = torch.arange(len(q))[:, None] - torch.arange(len(q))
    return (q @ k.T / 4).masked_fill((age < 0) | (age >= WINDOW), -torch.inf).softmax(-1) @ v


def decode(q, k, v, first_shift):
    cache, out = k.new_zeros(2, WINDOW, k.shape[1]), []
    for t in range(len(q)):
        if t >= first_shift:  # culprit
            cache = cache.roll(-1, 1)  # culprit
        slot = min(t, WINDOW - 1)
        cache[0, slot], cache[1, slot] = k[t], v[t]
        out.append((cache[0, : slot + 1] @ q[t] / 4).softmax(-1) @ cache[1, : slot + 1])
    return torch.stack(out)


def faulty(q, k, v):
    return decode(q, k, v, WINDOW - 1)


def healthy(q, k, v):
    return decode(q, k, v, WINDOW)
