"""lstsq's default rank cut-off drops a column of a tall float32 fit, so a depth map's scale gets the wrong sign."""

import torch

SOURCE = "https://github.com/pytorch/pytorch/issues/127223"
KIND = "ill_conditioned"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(18)
    predicted = 20 + 200 * torch.rand(240 * 320, generator=g)
    measured = 1.5 - 0.005 * predicted + 0.02 * torch.randn(240 * 320, generator=g)
    return predicted, measured


def faulty(predicted, measured):
    design = torch.stack([predicted, torch.ones_like(predicted)], 1)
    fit = torch.linalg.lstsq(design, measured[:, None]).solution  # culprit
    return fit[:, 0]


def healthy(predicted, measured):
    px, py = predicted.mean(), measured.mean()
    x, y = predicted - px, measured - py
    scale = (x * y).sum() / (x * x).sum()
    return torch.stack([scale, py - scale * px])
