"""Stand-ins for torch_npu's fused operators: its schemas, and float32 kernels on the accelerator alone.

Each formula is written from Ascend's manual, in other terms than freebench's reference.
"""

import contextlib
import functools
import math

import torch
import torch.nn.functional as F
from freebench._engine import native
from torch.utils._pytree import tree_leaves, tree_map_only

_ADAM = "Scalar beta1_power, Scalar beta2_power, Scalar lr, {}Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad"
_OUTS = "*, Tensor(a!) var, Tensor(b!) m, Tensor(c!) v) -> (Tensor(a!), Tensor(b!), Tensor(c!))"
_WINDOW = "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0"
_PACKING = "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0"
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_SCHEMAS = [
    f"npu_apply_adam.out({_ADAM.format('')}, bool? use_locking, bool? use_nesterov, {_OUTS}",
    f"npu_apply_adam_w.out({_ADAM.format('Scalar weight_decay, ')}, Tensor? max_grad_norm, bool? amsgrad, "
    f"bool? maximize, {_OUTS}",
    "npu_confusion_transpose(Tensor self, int[] perm, int[] shape, bool transpose_first) -> Tensor",
    "npu_confusion_transpose_backward(Tensor grad, int[] perm, SymInt[] shape, bool transpose_first) -> Tensor",
    "fast_gelu(Tensor self) -> Tensor",
    "npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor",
    "npu_layer_norm_eval(Tensor input, int[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
    "float eps=1e-05) -> Tensor",
    "npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
    "npu_linear_backward(Tensor grad, Tensor input, Tensor weight) -> (Tensor, Tensor)",
    f"npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, {_MASKS}, "
    f"float scale=1., {_WINDOW}, {_PACKING}) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, "
    f"{_MASKS}, Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, "
    f"Tensor? attention_in=None, float scale_value=1., {_WINDOW}, {_PACKING}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') -> Tensor",
    "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') "
    "-> (Tensor, Tensor, Tensor)",
    "npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False) -> Tensor",
    "npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, Scalar scale, bool fixed_triu_mask) "
    "-> Tensor",
    "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
    "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
    "npu_group_norm_silu(Tensor input, Tensor? weight, Tensor? bias, int group, float eps=0.00001) "
    "-> (Tensor, Tensor, Tensor)",
    "npu_mish(Tensor self) -> Tensor",
    "npu_mish_backward(Tensor grad, Tensor input) -> Tensor",
    "npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) -> (Tensor, Tensor, Tensor)",
    "npu_sort_v2(Tensor self, int dim=-1, bool descending=False) -> Tensor",
]
_library = torch.library.Library("npu", "DEF")
for _schema in _SCHEMAS:
    _library.define(_schema)
npu = torch.ops.npu
_SPLITS = {"BNSD": "bnsd", "BSND": "bsnd", "BSH": "bsnd", "SBH": "sbnd"}


def _hidden(queries, keys, mask, mode, before, after, prefix):
    row, column = torch.arange(queries)[:, None], torch.arange(keys)
    lag = row - column + (keys - queries) * (mode >= 3)
    outside = (lag > before) | (-lag > after)
    if mode == 0:
        return lag != lag if mask is None else mask | outside
    if mode == 6:
        return (lag < 0) & (column >= torch.tensor(prefix)[:, None, None, None])
    return {1: mask, 2: lag < 0, 3: lag < 0, 4: outside, 5: mask}[mode]


def attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    pse=None,
    padding_mask=None,
    atten_mask=None,
    scale=1.0,
    keep_prob=1.0,
    pre_tockens=2**31 - 1,
    next_tockens=2**31 - 1,
    inner_precise=0,
    prefix=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
):
    if input_layout == "TND":
        pieces = zip(
            *(
                each.tensor_split(ends[:-1])
                for each, ends in ((query, actual_seq_qlen), (key, actual_seq_kvlen), (value, actual_seq_kvlen))
            ),
            strict=True,
        )
        each_alone = functools.partial(attention, atten_mask=atten_mask, scale=scale, sparse_mode=sparse_mode)
        parts = [each_alone(q[None], k[None], v[None], head_num, "BSND") for q, k, v in pieces]
        return torch.cat([each[0][0] for each in parts]), *(
            torch.cat([each[i].reshape(-1, head_num, 8) for each in parts]) for i in (1, 2)
        )
    split, width = _SPLITS[input_layout], query.shape[-1] // (head_num if query.dim() == 3 else 1)
    q, k, v = (
        torch.einsum(f"{split}->bnsd", each.unflatten(-1, (-1, width)) if each.dim() == 3 else each)
        for each in (query, key, value)
    )
    k, v = (each.repeat_interleave(head_num // each.shape[1], 1) for each in (k, v))
    scores = (q @ k.mT + (0 if pse is None else pse)) * scale
    scores = scores.masked_fill(
        _hidden(*scores.shape[2:], atten_mask, sparse_mode, pre_tockens, next_tockens, prefix), -math.inf
    )
    largest = scores.amax(-1, keepdim=True)
    sums = (scores - largest).exp().sum(-1, keepdim=True)
    output = torch.einsum(f"bnsd->{split}", scores.softmax(-1) @ v).reshape(query.shape)
    return output, largest.repeat(1, 1, 1, 8), sums.repeat(1, 1, 1, 8)


def _adam(power1, power2, lr, beta1, beta2, eps, grad, _locking, nesterov, *, var, m, v):
    m, v = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad**2
    direction = beta1 * m + (1 - beta1) * grad if nesterov else m
    return var - lr * (1 - power2) ** 0.5 / (1 - power1) * direction / (v.sqrt() + eps), m, v


def _adam_w(power1, power2, lr, decay, beta1, beta2, eps, grad, largest, amsgrad, maximize, *, var, m, v):
    m, v = beta1 * m + (1 - beta1) * (-grad if maximize else grad), beta2 * v + (1 - beta2) * grad**2
    spread = (torch.where(v > largest, v, largest) if amsgrad else v) / (1 - power2 * beta2)
    return var - lr * decay * var - lr * m / (1 - power1 * beta1) / (spread.sqrt() + eps), m, v


def _rotary(x, cosines, sines, mode="half"):
    half = x.shape[-1] // 2
    partner = torch.arange(2 * half).roll(half) if mode == "half" else torch.arange(2 * half) ^ 1
    return x * cosines + x[..., partner] * torch.where(partner > torch.arange(2 * half), -1, 1) * sines


def _rms_norm(x, gain, eps=1e-6):
    return F.rms_norm(x, gain.shape, gain, eps), (
        x.var(-1, correction=0, keepdim=True) + x.mean(-1, True) ** 2 + eps
    ) ** -0.5


def _group_norm_silu(x, gain, bias, groups, eps=1e-5):
    y, mean, scale = torch.native_group_norm(x, gain, bias, *x.shape[:2], x[0, 0].numel(), groups, eps)
    return y * y.sigmoid(), mean, scale


def _gating(x, finished=None, k=1):
    weights, experts = x.softmax(-1).topk(k)
    experts = experts if finished is None else torch.where(finished[:, None], x.shape[-1], experts)
    return weights, experts.int(), (torch.arange(len(x))[:, None] + len(x) * torch.arange(k)).int()


FORMULAS = {
    "npu_apply_adam": _adam,
    "npu_apply_adam_w": _adam_w,
    "npu_confusion_transpose": lambda x, order, shape, first: (
        x.permute(order).reshape(shape) if first else x.reshape(shape).permute(order)
    ),
    "fast_gelu": lambda x: x / (1 + (-1.702 * x).exp()),
    "npu_layer_norm_eval": F.layer_norm,
    "npu_linear": lambda x, weight, bias=None: x @ weight.T + (0 if bias is None else bias),
    "npu_fusion_attention": attention,
    "npu_rms_norm": _rms_norm,
    "npu_rotary_mul": _rotary,
    "npu_scaled_masked_softmax": lambda x, mask, scale=1, fixed=False: torch.where(
        torch.ones_like(mask).triu(1) if fixed else mask, -1e4, x * scale
    ).softmax(-1),
    "npu_swiglu": lambda x, dim=-1: F.glu(x.roll(x.shape[dim] // 2, dim), dim) * x.chunk(2, dim)[0],
    "npu_group_norm_silu": _group_norm_silu,
    "npu_mish": lambda x: x * x.exp().log1p().tanh(),
    "npu_moe_gating_top_k_softmax": _gating,
    "npu_sort_v2": lambda x, dim=-1, descending=False: x.topk(x.shape[dim], dim, largest=descending).values,
}


def _attention_backward(dy, results, *arguments, scale=1.0, **keywords):
    saved = {"attention_in": results[0], "softmax_max": results[1], "softmax_sum": results[2]}
    return npu.npu_fusion_attention_grad(*arguments[:3], dy, *arguments[3:], scale_value=scale, **saved, **keywords)[:3]


# As torch_npu's derivatives call them: the gradient of the first result, all results, then forward's arguments.
BACKWARDS = {
    "npu_confusion_transpose": lambda dy, _, x, order, __, first: npu.npu_confusion_transpose_backward(
        dy, order, x.shape, not first
    ),
    "fast_gelu": lambda dy, _, x: npu.npu_fast_gelu_backward(dy, x),
    "npu_linear": lambda dy, _, x, weight, bias: npu.npu_linear_backward(dy, x, weight),
    "npu_fusion_attention": _attention_backward,
    "npu_rms_norm": lambda dy, results, x, gain, eps: npu.npu_rms_norm_backward(dy, x, gain, results[1]),
    "npu_rotary_mul": lambda dy, _, *arguments: npu.npu_rotary_mul_backward(dy, *arguments),
    "npu_scaled_masked_softmax": lambda dy, results, x, *rest: npu.npu_scaled_masked_softmax_backward(
        dy, results[0], *rest
    ),
    "npu_swiglu": lambda dy, _, *arguments: npu.npu_swiglu_backward(dy, *arguments),
    "npu_mish": lambda dy, _, x: npu.npu_mish_backward(dy, x),
}


def cases():
    """By a title: an operator's name, its arguments and its keywords, in float64."""
    r = functools.partial(torch.randn, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    later = torch.ones(6, 6, dtype=torch.bool).triu(1)
    picture = torch.ones(2048, 2048, dtype=torch.bool).triu(1)

    def state():
        return {"var": r(5), "m": r(5), "v": r(5).abs()}

    def heads(queries=6):
        return r(2, 4, queries, 8), r(2, 4, 6, 8), r(2, 4, 6, 8), 4, "BNSD"

    adam, adam_w = (0.5, 0.7, 0.1, 0.9, 0.99, 1e-8), (0.5, 0.7, 0.1, 0.2, 0.9, 0.99, 1e-8)
    made = {
        "npu_apply_adam": {
            "": ((*adam, r(5), False, False), state()),
            "nesterov": ((*adam, r(5), False, True), state()),
        },
        "npu_apply_adam_w": {
            "": ((*adam_w, r(5), None, False, False), state()),
            "maximize": ((*adam_w, r(5), None, False, True), state()),
            "amsgrad": ((*adam_w, r(5), r(5).abs(), True, False), state()),
        },
        "npu_confusion_transpose": {
            "first": ((r(2, 3, 4), [2, 0, 1], [8, 3], True), {}),
            "last": ((r(6, 4), [2, 0, 1], [2, 3, 4], False), {}),
        },
        "fast_gelu": {"": ((3 * r(40),), {})},
        "npu_layer_norm_eval": {"": ((r(3, 8), [8]), {}), "affine": ((r(3, 8), [8], r(8), r(8), 0.1), {})},
        "npu_linear": {"": ((r(3, 8), r(5, 8), r(5)), {})},
        "npu_rms_norm": {"": ((r(2, 3, 8), r(8), 0.1), {})},
        "npu_rotary_mul": {
            "": ((r(2, 3, 4, 8), r(1, 3, 1, 8), r(1, 3, 1, 8)), {}),
            "interleave": ((r(2, 3, 4, 8), r(1, 3, 1, 8), r(1, 3, 1, 8), "interleave"), {}),
        },
        "npu_scaled_masked_softmax": {
            "": ((r(2, 2, 6, 6), later.T, 0.5, False), {}),
            "fixed": ((r(2, 2, 6, 6), later.T, 0.5, True), {}),
        },
        "npu_swiglu": {"": ((r(4, 8), -1), {}), "rows": ((r(4, 8), 0), {})},
        "npu_group_norm_silu": {"": ((r(2, 4, 3, 3), r(4), r(4), 2, 0.1), {})},
        "npu_mish": {"": ((3 * r(40),), {})},
        "npu_moe_gating_top_k_softmax": {"": ((r(5, 8), None, 2), {}), "finished": ((r(5, 8), r(5) > 0, 3), {})},
        "npu_sort_v2": {"": ((r(3, 8),), {}), "descending": ((r(3, 8), 0, True), {})},
        "npu_fusion_attention": {
            title: (arguments, {"scale": 0.3, **keywords})
            for title, (arguments, keywords) in {
                "BNSD": (heads(), {}),
                "BSND grouped": ((r(2, 6, 4, 8), r(2, 6, 2, 8), r(2, 6, 2, 8), 4, "BSND"), {}),
                "BSH": ((r(2, 6, 32), r(2, 6, 16), r(2, 6, 16), 4, "BSH"), {"atten_mask": later}),
                "SBH": ((r(6, 2, 32), r(6, 2, 32), r(6, 2, 32), 4, "SBH"), {"pse": r(2, 4, 6, 6)}),
                "TND": (
                    (r(7, 4, 8), r(9, 4, 8), r(9, 4, 8), 4, "TND"),
                    {"actual_seq_qlen": [3, 7], "actual_seq_kvlen": [4, 9], "atten_mask": picture, "sparse_mode": 3},
                ),
                "mode 0 band": (heads(), {"atten_mask": later | later.T.tril(-3), "pre_tockens": 2, "next_tockens": 0}),
                "mode 1": (heads(), {"atten_mask": later.T, "sparse_mode": 1}),
                "mode 2": (heads(4), {"atten_mask": picture, "sparse_mode": 2}),
                "mode 3": (heads(4), {"atten_mask": picture, "sparse_mode": 3}),
                "mode 4": (heads(), {"atten_mask": picture, "sparse_mode": 4, "pre_tockens": 2, "next_tockens": 1}),
                "mode 4 shorter": (
                    heads(4),
                    {"atten_mask": picture, "sparse_mode": 4, "pre_tockens": 2, "next_tockens": 1},
                ),
                "mode 5": (
                    heads(),
                    {
                        "atten_mask": (later & (torch.arange(6) > 2)).expand(2, 1, 6, 6),
                        "sparse_mode": 5,
                        "prefix": [3, 3],
                    },
                ),
                "mode 6": (heads(), {"atten_mask": picture, "sparse_mode": 6, "prefix": [2, 4]}),
            }.items()
        },
    }
    return {f"{name} {title}".strip(): (name, *call) for name, calls in made.items() for title, call in calls.items()}


def as_reference(function, *arguments, **keywords):
    """The tensors that it returns, with each operator replaced by freebench's reference."""
    results = []
    arguments, keywords = tree_map_only(torch.Tensor, torch.clone, (arguments, keywords))
    assert native.run_as_reference(lambda: results.extend(tree_leaves(function(*arguments, **keywords))), True) == ""
    return [each for each in results if isinstance(each, torch.Tensor)]


_faults = {}


@contextlib.contextmanager
def fault(name, spoil):
    """The kernel's first result goes through `spoil`."""
    _faults[name] = spoil
    try:
        yield
    finally:
        del _faults[name]


def _kernel(name, *arguments, **keywords):
    like = next(each for each in arguments if isinstance(each, torch.Tensor))
    if like.dtype == torch.float64:
        raise NotImplementedError(f"{name} has no float64 kernel")
    plain = tree_map_only(
        torch.Tensor, lambda x: x.cpu().float() if x.is_floating_point() else x.cpu(), (arguments, keywords)
    )
    first, *rest = tree_leaves(FORMULAS[name](*plain[0], **plain[1]))
    results = [_faults.get(name, torch.clone)(first).to(like), *(each.to(like.device) for each in rest)]
    if "adam" in name:
        return tuple(keywords[key].copy_(each) for key, each in zip(("var", "m", "v"), results, strict=True))
    results += [like.new_empty(0), 0, 0, 0] * (name == "npu_fusion_attention")
    return tuple(results) if rest else results[0]


for _name in FORMULAS:
    _library.impl(_name + ".out" * ("adam" in _name), functools.partial(_kernel, _name), "PrivateUse1")

# One of them trains.
FORMULAS["npu_swiglu_backward"] = lambda dy, x, dim=-1: torch.cat(
    [torch.ops.aten.silu_backward(dy * x.chunk(2, dim)[1], x.chunk(2, dim)[0]), dy * F.silu(x.chunk(2, dim)[0])], dim
)
_library.impl("npu_swiglu_backward", functools.partial(_kernel, "npu_swiglu_backward"), "PrivateUse1")
torch.library.register_autograd(
    "npu::npu_swiglu",
    lambda context, dy: (npu.npu_swiglu_backward(dy, *context.saved_tensors, context.dim), None),
    setup_context=lambda ctx, inputs, output: (ctx.save_for_backward(inputs[0]), setattr(ctx, "dim", inputs[1])),
)
