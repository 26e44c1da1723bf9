"""A k-means step divides zero by zero for a cluster that won no points, and blending by a zero rate keeps the NaN."""

import torch

KIND = "nan"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(129)
    labels = torch.randint(0, 10, (80,), generator=g)
    return torch.randn(80, 6, generator=g), torch.randn(12, 6, generator=g), labels


def faulty(points, centres, labels):
    counts = torch.bincount(labels, minlength=12).to(points.dtype)[:, None]
    sums = torch.zeros_like(centres).index_add(0, labels, points)
    means = sums / counts  # culprit
    return torch.lerp(centres, means, counts / (counts + 4))


def healthy(points, centres, labels):
    counts = torch.bincount(labels, minlength=12).to(points.dtype)[:, None]
    return (4 * centres).index_add(0, labels, points) / (counts + 4)
