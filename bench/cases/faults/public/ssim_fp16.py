"""SSIM's local variances cancel in fp16 on bright smooth images, and scores go past 1."""

import torch

SOURCE = "https://github.com/Lightning-AI/torchmetrics/issues/1290"
KIND = "cancellation"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(10)
    sky = torch.linspace(0.7, 0.95, 64).expand(2, 1, 64, 64)
    target = sky + 0.005 * torch.randn(2, 1, 64, 64, generator=g)
    restored = target + 0.01 * torch.randn(2, 1, 64, 64, generator=g)
    return restored.half(), target.half()


def faulty(a, b):
    pool = torch.nn.functional.avg_pool2d
    ma, mb = pool(a, 7, 1), pool(b, 7, 1)
    aa, bb, ab = pool(a * a, 7, 1), pool(b * b, 7, 1), pool(a * b, 7, 1)
    ma2, mb2, mab = ma * ma, mb * mb, ma * mb
    va = aa - ma2  # culprit
    vb = bb - mb2  # culprit
    cov = ab - mab  # culprit
    brightness = (2 * mab + 1e-4) / (ma2 + mb2 + 1e-4)
    structure = (2 * cov + 9e-4) / (va + vb + 9e-4)
    return brightness * structure


def healthy(a, b):
    pool = torch.nn.functional.avg_pool2d
    dtype = a.dtype
    wide = torch.promote_types(dtype, torch.float32)
    a, b = a.to(wide), b.to(wide)
    ma, mb = pool(a, 7, 1), pool(b, 7, 1)
    va = pool(a * a, 7, 1) - ma * ma
    vb = pool(b * b, 7, 1) - mb * mb
    cov = pool(a * b, 7, 1) - ma * mb
    brightness = (2 * ma * mb + 1e-4) / (ma * ma + mb * mb + 1e-4)
    structure = (2 * cov + 9e-4) / (va + vb + 9e-4)
    return (brightness * structure).to(dtype)
