"""Embeddings beyond the calibrated range are cast to bytes without a clip, and come back at the other end of
the range."""

import torch

SOURCE = "https://github.com/huggingface/sentence-transformers/pull/3847"
KIND = "quantization"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return torch.randn(64, 48, generator=g), torch.randn(600, 48, generator=g)


def exact(x, calibration):
    return x.clone()


def grid(calibration):
    low, high = calibration.aminmax(dim=0)
    return low, (high - low) / 255


def faulty(x, calibration):
    low, step = grid(calibration)
    codes = ((x - low) / step).to(torch.uint8)  # culprit
    return (codes + 0.5) * step + low


def healthy(x, calibration):
    low, step = grid(torch.cat([x, calibration]))
    codes = ((x - low) / step).clamp(0, 255).to(torch.uint8)
    return (codes + 0.5) * step + low
