"""Embedding backward adds into a bf16 row one token at a time, so frequent tokens lose most of their gradient."""

import torch

SOURCE = "https://github.com/tenstorrent/tt-metal/pull/53386"
KIND = "absorption"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(35)
    table = (0.02 * torch.randn(256, 32, generator=g)).bfloat16()
    ids = torch.multinomial(1 / torch.arange(1.0, 257.0), 16384, replacement=True, generator=g)  # Zipf text
    return table.requires_grad_(), ids.view(16, 1024)


def faulty(table, ids):
    return torch.nn.functional.embedding(ids, table)  # culprit


def healthy(table, ids):
    wide = table.to(torch.promote_types(table.dtype, torch.float32))
    return torch.nn.functional.embedding(ids, wide).to(table.dtype)
