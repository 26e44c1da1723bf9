"""AdamW's second moment is in bfloat16, where a factor of 0.999 changes nothing. It remembers the early, large
gradients for ever."""

import torch

SOURCE = "https://github.com/NVIDIA-NeMo/Automodel/pull/2248"
KIND = "absorption"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    size = 0.3 + 3 * torch.exp(-torch.arange(800.0) / 30)
    return ((size[:, None] * torch.randn(800, 128, generator=g)).bfloat16(),)


@torch.enable_grad()
def train(batches, dtype):
    w = torch.zeros(batches.shape[1], dtype=dtype, requires_grad=True)  # culprit
    optimizer = torch.optim.AdamW([w], lr=1e-3, weight_decay=0)
    for batch in batches:
        optimizer.zero_grad()
        (w * batch).sum().backward()
        optimizer.step()  # culprit
    return optimizer.state[w]["exp_avg_sq"]


def exact(batches):
    return train(batches, torch.float64)


def faulty(batches):
    return train(batches, torch.bfloat16)


def healthy(batches):
    return train(batches, torch.float32)
