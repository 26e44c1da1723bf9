"""An RMS norm in Triton that squares in the dtype of its input."""

import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ["TRITON_INTERPRET"] = str(int(DEVICE == "cpu"))

import triton  # noqa: E402
import triton.language as tl  # noqa: E402


@triton.jit
def rms_norm_kernel(x_ptr, y_ptr, WIDTH: tl.constexpr):
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    x = tl.load(x_ptr + places)
    squares = x * x
    power = tl.sum(squares.to(tl.float32), 0) / WIDTH
    tl.store(y_ptr + places, x * tl.rsqrt(power + 1e-6))


def rms_norm(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    rms_norm_kernel[(len(x),)](x, y, x.shape[1])
    return y


torch.manual_seed(0)
normed = rms_norm(100 * torch.randn(8, 256, dtype=torch.float16, device=DEVICE))
