"""Expert outputs are added into a bf16 buffer in arrival order, so identical calls differ (GPU atomics emulated
by a shuffle)."""

import torch

SOURCE = "https://github.com/huggingface/transformers/pull/43362"
KIND = "nondeterministic"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(21)
    return ((torch.randn(256, 8, 64, generator=g) / 8).bfloat16(),)  # token, chosen expert, channel


def faulty(parts):
    tokens, k, width = parts.shape
    scheduler = torch.Generator()
    scheduler.seed()  # unseeded on purpose: stands in for the order in which GPU threads arrive
    rows = torch.arange(tokens)
    arrival = torch.rand(tokens, k, generator=scheduler).argsort(-1)  # culprit
    out = parts.new_zeros(tokens, width)
    for slot in arrival.T:
        out.index_add_(0, rows, parts[rows, slot])  # culprit
    return out


def healthy(parts):
    return parts.sum(1)
