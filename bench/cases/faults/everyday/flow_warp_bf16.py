"""Adding optical flow to pixel indices in bf16 rounds off the sub-pixel part, so the warp blends the wrong amounts."""

import torch

KIND = "rounding"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(116)
    return torch.randn(8, 250, generator=g).bfloat16(), (3 * torch.rand(8, 240, generator=g)).bfloat16()


def faulty(row, flow):
    where = torch.arange(240) + flow  # culprit
    left = where.floor()
    index = left.long()
    return torch.lerp(row.gather(1, index), row.gather(1, index + 1), where - left)


def healthy(row, flow):
    whole = flow.floor()
    index = torch.arange(240) + whole.long()
    return torch.lerp(row.gather(1, index), row.gather(1, index + 1), flow - whole)
