"""An ALiBi bias built from absolute positions in bf16 merges nearby keys and swamps the scores."""

import torch

SOURCE = "https://github.com/baichuan-inc/Baichuan2/issues/254"
KIND = "rounding"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(2)
    scores = torch.randn(8, 4096, generator=g).bfloat16()  # the newest query of 8 heads against 4096 keys
    slopes = (0.5 ** torch.arange(1, 9)).bfloat16()
    return scores, slopes


def faulty(scores, slopes):
    pos = torch.arange(scores.shape[-1]).to(scores.dtype)  # culprit
    bias = slopes[:, None] * pos  # culprit
    biased = scores + bias  # culprit
    return biased.softmax(-1)


def healthy(scores, slopes):
    n = scores.shape[-1]
    wide = torch.promote_types(scores.dtype, torch.float32)
    distance = torch.arange(1 - n, 1, dtype=wide)
    biased = scores.to(wide) + slopes.to(wide)[:, None] * distance
    return biased.softmax(-1).to(scores.dtype)
