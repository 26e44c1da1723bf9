"""A fused add-and-norm operator cuts its float32 results down to bfloat16 instead of rounding. The stream
shrinks over 72 calls."""

import torch

SOURCE = "https://github.com/ROCm/aiter/issues/5151"
KIND = "inaccurate_kernel"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return torch.randn(8, 64, generator=g).bfloat16(), (0.02 * torch.randn(72, 64, 64, generator=g)).bfloat16()


def narrow(t, dtype, cut):
    if cut and dtype == torch.bfloat16:
        t = (t.view(torch.int32) & -65536).view(torch.float32)  # culprit
    return t.to(dtype)


@torch.library.custom_op("residual_truncated::add_norm", mutates_args=())
def add_norm(stream: torch.Tensor, branch: torch.Tensor, cut: bool) -> tuple[torch.Tensor, torch.Tensor]:
    total = stream.to(torch.promote_types(stream.dtype, torch.float32)) + branch
    unit = total * (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return narrow(total, stream.dtype, cut), narrow(unit, stream.dtype, cut)


def stack(stream, layers, cut):
    unit = stream
    for w in layers:
        branch = unit @ w
        stream, unit = add_norm(stream, branch, cut)  # culprit
    return stream


def exact(stream, layers):
    return stack(stream, layers, False)


def faulty(stream, layers):
    return stack(stream, layers, True)


def healthy(stream, layers):
    return stack(stream, layers, False)
