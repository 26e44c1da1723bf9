"""Only in float16, a clamp turns an overflow into a finite wrong value. A twin that follows the clamp is wrong too."""

import torch

SOURCE = "https://github.com/huggingface/transformers/issues/9295"
KIND = "overflow"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    w = 300 * torch.randn(64, 64, generator=g)
    w[:, :2] *= 40
    return (4 * torch.randn(32, 64, generator=g)).half(), w.half()


def exact(x, w):
    return torch.nn.functional.rms_norm(x @ w, (64,), eps=1e-6)


def faulty(x, w):
    h = x @ w  # culprit
    limit = torch.finfo(h.dtype).max - 1000
    h = h.clamp(-limit, limit)  # culprit
    return torch.nn.functional.rms_norm(h.float(), (64,), eps=1e-6).to(x.dtype)


def healthy(x, w):
    return exact(x.float(), w.float()).to(x.dtype)
