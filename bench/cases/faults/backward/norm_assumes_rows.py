"""A custom operator's registered backward takes its means over all but the first axis. That is right only for a
matrix."""

import torch

SOURCE = "https://github.com/flagos-ai/FlagGems/issues/5392"
KIND = "wrong_gradient"
STAGE = "backward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return (torch.randn(4, 16, 32, generator=g).requires_grad_(),)


def exact(x):
    return torch.nn.functional.layer_norm(x, x.shape[-1:]).exp()


@torch.library.custom_op("norm_assumes_rows::norm", mutates_args=())
def norm(x: torch.Tensor, as_matrix: bool) -> torch.Tensor:
    return torch.nn.functional.layer_norm(x, x.shape[-1:])


def remember(ctx, inputs, output):
    ctx.axes = tuple(range(1, output.dim())) if inputs[1] else (-1,)  # culprit
    ctx.save_for_backward(inputs[0], output)


def backward(ctx, grad):  # culprit
    x, y = ctx.saved_tensors
    centred = grad - grad.mean(ctx.axes, keepdim=True) - y * (grad * y).mean(ctx.axes, keepdim=True)  # culprit
    return centred * (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt(), None  # culprit


norm.register_autograd(backward, setup_context=remember)


def faulty(x):
    return norm(x, True).exp()  # culprit


def healthy(x):
    return norm(x, False).exp()
