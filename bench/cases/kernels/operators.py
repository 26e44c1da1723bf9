"""PyTorch custom operators and autograd functions, each wrong and mended; the culprits are model-labelled."""

from functools import partial

import torch
from torch.autograd.function import once_differentiable


def require(condition, message):
    if not condition:
        raise ValueError(message)


def draw(*shapes, dtype=torch.float32, grad=False):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator).to(dtype).requires_grad_(grad) for shape in shapes)


def case(function, reference, inputs):
    return partial(function, bug=True), partial(function, bug=False), reference, inputs


def widen(x):
    require(x.is_floating_point(), "expected a floating-point tensor")
    return x.to(torch.promote_types(x.dtype, torch.float32))


@torch.library.custom_op("kernel_cases::variance", mutates_args=())
def variance(x: torch.Tensor, bug: bool) -> torch.Tensor:
    wide = widen(x)
    if bug:
        return (wide.square().mean(-1) - wide.mean(-1).square()).to(x.dtype)  # culprit
    return wide.var(-1, correction=0).to(x.dtype)


@variance.register_fake
def variance_fake(x, bug):
    return x.new_empty(x.shape[:-1])


def variance_reference(x):
    return x.var(-1, correction=0)


@torch.library.custom_op("kernel_cases::softplus", mutates_args=())
def softplus(x: torch.Tensor, bug: bool) -> torch.Tensor:
    wide = widen(x)
    return (wide.clamp_min(0) + (-wide.abs()).exp().log1p()).to(x.dtype)


@softplus.register_fake
def softplus_fake(x, bug):
    return torch.empty_like(x)


def softplus_setup(ctx, inputs, output):
    x, ctx.bug = inputs
    ctx.save_for_backward(x)


def softplus_backward(ctx, dy):
    (x,) = ctx.saved_tensors
    wide = widen(x)
    if ctx.bug:
        return (dy * wide.exp() / (1 + wide.exp())).to(x.dtype), None  # culprit
    return (dy * wide.sigmoid()).to(x.dtype), None


softplus.register_autograd(softplus_backward, setup_context=softplus_setup)


def softplus_reference(x):
    return torch.nn.functional.softplus(x, threshold=40)


@torch.library.custom_op("kernel_cases::permute_rows", mutates_args=())
def permute_rows(x: torch.Tensor, order: torch.Tensor, bug: bool) -> torch.Tensor:
    require(torch.equal(order.sort().values, torch.arange(len(x), device=x.device)), "expected a permutation")
    return x.index_select(0, order)


@permute_rows.register_fake
def permute_rows_fake(x, order, bug):
    return x.new_empty(x.shape)


def permute_rows_setup(ctx, inputs, output):
    _, order, ctx.bug = inputs
    ctx.save_for_backward(order)


def permute_rows_backward(ctx, dy):
    (order,) = ctx.saved_tensors
    if ctx.bug:
        return dy.index_select(0, order), None, None  # culprit
    return dy.index_select(0, order.argsort()), None, None


permute_rows.register_autograd(permute_rows_backward, setup_context=permute_rows_setup)


def permute_rows_reference(x, order):
    return x.index_select(0, order)


def permute_rows_inputs():
    return *draw((6, 10), grad=True), torch.tensor([2, 0, 5, 1, 3, 4])


@torch.library.custom_op("kernel_cases::bias_relu", mutates_args=())
def bias_relu(x: torch.Tensor, bias: torch.Tensor, bug: bool) -> torch.Tensor:
    require(x.is_floating_point() and x.dtype == bias.dtype, "expected one floating-point dtype")
    require(x.ndim > 0 and bias.shape == x.shape[-1:], "expected one bias per column")
    if bug:  # noqa: SIM108
        y = x.to(torch.float32).add_(bias)  # culprit
    else:
        y = widen(x) + bias
    return y.relu().to(x.dtype).contiguous()


@bias_relu.register_fake
def bias_relu_fake(x, bias, bug):
    return x.new_empty(x.shape)


def bias_relu_reference(x, bias):
    return (x + bias).relu()


class ScaleColumns(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, bug):
        ctx.save_for_backward(x, scale)
        ctx.bug = bug
        return x * scale

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        x, scale = ctx.saved_tensors
        if ctx.bug and not ctx.needs_input_grad[0]:  # culprit
            return None, None, None
        return dy * scale, (dy * x).sum_to_size(scale.shape), None


def scale_columns(x, scale, *, bug):
    require(x.is_floating_point() and x.dtype == scale.dtype, "expected one floating-point dtype")
    require(x.ndim > 0 and scale.shape == x.shape[-1:], "expected one scale per column")
    return ScaleColumns.apply(x, scale, bug)


def scale_columns_reference(x, scale):
    return x * scale


class RowProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bug):
        y = x.prod(-1)
        ctx.save_for_backward(x, y)
        ctx.bug = bug
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        x, y = ctx.saved_tensors
        if ctx.bug:
            return (dy * y).unsqueeze(-1) / x, None  # culprit
        wide = x.double()
        one = torch.ones_like(wide[..., :1])
        before = torch.cat([one, wide[..., :-1]], -1).cumprod(-1)
        after = torch.cat([wide[..., 1:], one], -1).flip(-1).cumprod(-1).flip(-1)
        return (dy.unsqueeze(-1) * before * after).to(x.dtype), None


def row_product(x, *, bug):
    require(x.is_floating_point() and x.ndim > 0, "expected floating-point rows")
    return RowProduct.apply(x, bug)


def row_product_reference(x):
    return x.prod(-1)


CASES = {
    "variance": case(variance, variance_reference, lambda: draw((6, 50))),
    "softplus": case(softplus, softplus_reference, lambda: draw((6, 50), grad=True)),
    "permute_rows": case(permute_rows, permute_rows_reference, permute_rows_inputs),
    "bias_relu": case(bias_relu, bias_relu_reference, lambda: draw((6, 20), (20,), dtype=torch.float16)),
    "scale_columns": case(scale_columns, scale_columns_reference, lambda: draw((6, 20), (20,), grad=True)),
    "row_product": case(row_product, row_product_reference, lambda: draw((8, 5), grad=True)),
}
