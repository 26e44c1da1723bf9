"""An RMS norm's eps defaults to that of the input's dtype: 0.0078 in bfloat16, twice the mean square of these
activations.

The report saw the effect in a GPU kernel; the default is spelt out here."""

import torch
import torch.nn.functional as F

SOURCE = "https://github.com/pytorch/pytorch/issues/189581"
KIND = "rounding"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return ((0.06 * torch.randn(16, 32, generator=g)).bfloat16(),)


def exact(x):
    return x / x.square().mean(-1, keepdim=True).sqrt()


def faulty(x):
    return F.rms_norm(x, x.shape[-1:], eps=torch.finfo(x.dtype).eps)  # culprit


def healthy(x):
    return F.rms_norm(x, x.shape[-1:], eps=torch.finfo(torch.float32).eps)
