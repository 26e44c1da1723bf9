"""An EMA copy of the weights kept in bf16 barely moves: most increments are under half a spacing."""

import torch

SOURCE = "https://github.com/d8ahazard/sd_dreambooth_extension/pull/1417"
KIND = "absorption"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(4)
    average = torch.randn(64, 64, generator=g) * 0.02
    live = average + torch.randn(64, 64, generator=g) * 0.01
    return average.bfloat16(), live.bfloat16()


def faulty(average, live):
    average = average.clone()
    for _ in range(300):
        gap = live - average
        average.add_(gap, alpha=0.001)  # culprit
    return average


def healthy(average, live):
    wide = torch.promote_types(average.dtype, torch.float32)
    kept = average.to(wide, copy=True)
    for _ in range(300):
        gap = live.to(wide) - kept
        kept.add_(gap, alpha=0.001)
    return kept.to(average.dtype)
