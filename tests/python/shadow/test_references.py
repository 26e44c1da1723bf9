"""References: the users' own, and the built-in ones."""

import contextlib

import freebench
import pytest
import torch
from helpers import overflowing
from torch import nn
from torch.nn import functional

aten = torch.ops.aten


@torch.library.custom_op("subject::half_only", mutates_args=())
def half_only(x: torch.Tensor, *, dtype: torch.dtype, powers: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    assert x.dtype == torch.float16
    return (x ** powers[0]).to(dtype), x.sum()


@contextlib.contextmanager
def reference(op, function):
    freebench.register_reference(op, function)
    yield
    freebench.register_reference(op, None)


@pytest.mark.parametrize("layer", ["shadow", "improve_precision"])
@pytest.mark.parametrize("name", ["subject::half_only", "subject.half_only", half_only, torch.ops.subject.half_only])
def test_an_operator_without_a_wide_kernel_is_checked_by_its_reference(name, layer):
    def watched(power):
        with freebench.watch(perturb=layer) as run:
            _kept = half_only(overflowing(), dtype=torch.float32, powers=[power])
        return [each.kind for each in run.findings], run.coverage.skipped.get("no kernel")

    with reference(name, lambda x, *, dtype, powers: ((x ** powers[0]).to(dtype), None)):
        assert (watched(2), watched(1)) == ((["overflow"], None), ([], None))
    assert watched(2) == ([], 1)


def test_a_reference_that_raises_is_a_counted_failure():
    with (
        reference(half_only, lambda x, **_: 1 / 0),
        pytest.warns(freebench.FreebenchWarning, match="ZeroDivision"),
        freebench.watch() as run,
    ):
        assert half_only(overflowing(), dtype=torch.float32, powers=[1])[1] == 301
    assert sum(run.coverage.failed.values()) == 1


@pytest.mark.parametrize("name", ["half_only", "subject::half_onyl", 3])
def test_a_name_that_is_no_operators_is_refused(name):
    with pytest.raises(ValueError, match=f"no operator .*{name}.*mylib::fused_norm"):
        freebench.register_reference(name, abs)


def twins_of(function):
    """What the shadow makes of the results."""
    with freebench.watch(quiet=True, twin_dtype="float64") as run:
        twins = [run._session.wide_value(each) for each in function()]
    assert (run.coverage.failed, run.coverage.skipped.get("no kernel")) == ({}, None)
    return twins


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_the_fused_lstm_is_as_exact_as_float64(bidirectional, bias):
    lstm = nn.LSTM(5, 7, 2, bias=bias, bidirectional=bidirectional, batch_first=True)
    x = torch.randn(3, 6, 5)

    def train(dtype):
        lstm.zero_grad()
        output, (hidden, cell) = lstm.to(dtype)(x.to(dtype))
        (output.square().sum() + hidden.sum() + cell.square().sum()).backward()
        return torch.cat([each.grad.flatten() for each in lstm.parameters()])

    with freebench.watch(lstm) as run:
        got = train(torch.float32)
    exact = train(torch.float64)
    assert run.accuracy[0].gradient_error == pytest.approx(float((got - exact).norm() / exact.norm()), rel=1e-4)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((24, 8), (3, 8, 16), lambda a, b: torch.cat([a[:8] @ b[0], a[8:] @ b[2]])),
        ((3, 16, 8), (8, 24), lambda a, b: torch.cat([a[0] @ b[:, :8], a[2] @ b[:, 8:]], 1)),
        ((8, 24), (24, 16), lambda a, b: torch.stack([a[:, :8] @ b[:8], 0 * a @ b, a[:, 8:] @ b[8:]])),
        ((3, 8, 8), (3, 8, 16), torch.bmm),
    ],
)
def test_every_form_of_grouped_mm(a, b, expected):
    a, b = torch.randn(a).bfloat16(), torch.randn(b).bfloat16()
    ends = None if a.dim() == b.dim() == 3 else torch.tensor([8, 8, 24], dtype=torch.int32)
    torch.testing.assert_close(twins_of(lambda: [torch._grouped_mm(a, b, ends)])[0], expected(a.double(), b.double()))


@contextlib.contextmanager
def stand_in(name):
    """A CPU kernel that only has the shapes of the real one's results, from torch's own description of them."""
    op = getattr(aten, name).default

    def kernel(*args, **kwargs):
        args = [each.to("meta") if isinstance(each, torch.Tensor) else each for each in args]
        results = op(*args, **kwargs)
        return tuple(torch.zeros_like(x, device="cpu") if isinstance(x, torch.Tensor) else x for x in results)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernel, "CPU")
        yield op


def exact_attention(query, key, value, cotangent, mask):
    leaves = [each.double().requires_grad_() for each in (query, key, value)]
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        output = functional.scaled_dot_product_attention(*leaves, mask, scale=0.2, enable_gqa=True)
    return [output.detach(), *torch.autograd.grad(output, leaves, cotangent.double())]


def attention_twins(forward, backward, query, key, value, cotangent, **given):
    """Calls both kernels with whichever of the given values their schemas name."""
    given |= {"query": query, "key": key, "value": value, "dropout_p": 0.0, "scale": 0.2, "return_debug_mask": False}
    given |= {"grad_out": cotangent, "grad_out_": cotangent, "compute_log_sumexp": True, "bias_requires_grad": False}
    given |= {"grad_input_mask": [True, True, True, False], "max_q": 40, "max_k": 40}
    given |= dict.fromkeys(["philox_seed", "philox_offset", "rng_state", "unused"], torch.zeros((), dtype=torch.long))
    given |= {"max_seqlen_q": 40, "max_seqlen_k": 40}

    def call(op):
        def value_of(argument):
            missing = torch.empty(0) if str(argument.type) == "Tensor" else argument.default_value
            return given.get(argument.name, missing)

        arguments = op._schema.arguments
        keywords = {each.name: value_of(each) for each in arguments if each.kwarg_only}
        return op(*(value_of(each) for each in arguments if not each.kwarg_only), **keywords)

    def both():
        given["out"], given["logsumexp"] = call(first)[:2]
        return [given["out"], *call(second)[:3]]

    with stand_in(forward) as first, stand_in(backward) as second:
        return twins_of(both)


KERNELS = {  # the backward, whether positions come before heads, and whether the diagonal is counted from the end
    "_scaled_dot_product_flash_attention": ("_backward", False, True),
    "_scaled_dot_product_efficient_attention": ("_backward", False, False),
    "_scaled_dot_product_cudnn_attention": ("_backward", False, False),
    "_scaled_dot_product_fused_attention_overrideable": ("_backward", False, False),
    "_flash_attention": ("_forward", True, True),
    "_efficient_attention": ("_forward", True, True),
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_each_fused_attention_and_its_backward(name, masked):
    suffix, transposes, from_end = KERNELS[name]
    heads = 4 if "efficient" in name else 2
    tensors = [torch.randn(2, h, n, 8).half() for h, n in [(4, 9), (heads, 13), (heads, 13), (4, 9)]]
    given = {"is_causal": masked, "custom_mask_type": 2 * masked}
    mask = torch.zeros(9, 13, dtype=torch.float64)
    if masked:
        mask.masked_fill_(torch.ones(9, 13).tril(4 * from_end) == 0, -torch.inf)
    if masked and transposes:
        given |= {"window_size_left": 2, "window_size": 3}
        mask.masked_fill_(torch.ones(9, 13).triu(2) == 0, -torch.inf)
    if masked and "flash" not in name:
        given["attn_bias"] = given["bias"] = torch.randn(2, 4, 9, 13).half()
        mask = mask + given["bias"]

    def laid_out(each):
        return [x.transpose(1, 2).contiguous() if transposes else x for x in each]

    got = attention_twins(name + suffix * transposes, name + "_backward", *laid_out(tensors), **given)
    torch.testing.assert_close(got, laid_out(exact_attention(*tensors, mask)))


def test_packed_sequences_that_are_too_long_for_one_block_of_scores():
    tensors, starts = [torch.randn(1000, 2, 8).half() for _ in range(4)], torch.tensor([0, 60, 1000], dtype=torch.int32)
    packing = {"cum_seq_q": starts, "cum_seq_k": starts, "is_causal": True}
    got = attention_twins("_flash_attention_forward", "_flash_attention_backward", *tensors, **packing)
    mask = torch.block_diag(torch.ones(60, 60), torch.ones(940, 940)).tril().bool()
    exact = exact_attention(*(each.transpose(0, 1)[None] for each in tensors), mask)
    torch.testing.assert_close(got, [each[0].transpose(0, 1) for each in exact])


def test_a_row_that_is_masked_by_the_least_number_is_empty_for_the_efficient_kernel():
    tensors, bias = [torch.randn(1, 2, 8, 8).bfloat16() for _ in range(4)], torch.zeros(1, 2, 8, 8).bfloat16()
    bias[:, :, 0] = bias[..., 7] = torch.finfo(torch.bfloat16).min
    name = "_scaled_dot_product_efficient_attention"
    got = attention_twins(name, name + "_backward", *tensors, attn_bias=bias)
    torch.testing.assert_close(got, exact_attention(*tensors, bias == 0))


def test_float8_attention_has_its_scales():
    levels = [torch.randn(2, heads, 6, 8).to(torch.float8_e4m3fn) for heads in (4, 2, 2)]
    scales, op = torch.rand(3, 2, 2).unbind(), aten._scaled_dot_product_flash_attention.quantized
    results = (torch.zeros(2, 4, 6, 8).bfloat16(), torch.zeros(2, 4, 6), None, None, 0, 0, None, None, None)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, lambda *_, **__: tuple(torch.zeros(0) if x is None else x for x in results), "CPU")
        (got,) = twins_of(lambda: op(*levels, *scales, scale=0.2)[:1])
    values = [
        x.double() * s.repeat_interleave(x.shape[1] // 2, 1)[..., None, None]
        for x, s in zip(levels, scales, strict=True)
    ]
    torch.testing.assert_close(got, exact_attention(*values, got, None)[0])


def packed_attention():
    """Operands for two sequences, where they start, and the exact results with a window of three keys."""
    tensors, starts = [torch.randn(20, 2, 8).half() for _ in range(4)], torch.tensor([0, 6, 20], dtype=torch.int32)
    mask = torch.block_diag(torch.ones(6, 6), torch.ones(14, 14)).tril().triu(-2).bool()
    exact = exact_attention(*(each.transpose(0, 1)[None] for each in tensors), mask)
    return tensors, starts, [each[0].transpose(0, 1) for each in exact]


def test_torchs_attention_over_packed_sequences():
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    (*given, cotangent), starts, exact = packed_attention()

    def forward(query, *_, **__):
        return torch.zeros_like(query), torch.zeros(2, 20), torch.zeros(2, dtype=torch.uint64)

    def both():
        settings = {"scale": 0.2, "window_size": [2, 0]}
        output, log_sums, state = varlen._varlen_attn(*given, starts, starts, 14, 14, True, **settings)
        known = (output, log_sums, starts, starts, 14, 14, True, state)
        return [output, *varlen._varlen_attn_backward(cotangent, *given, *known, **settings)]

    def into_own():
        output = torch.zeros_like(cotangent)
        varlen._varlen_attn_out(output, *given, starts, starts, 14, 14, True, scale=0.2, window_size=[2, 0])
        return [output]

    with torch.library._scoped_library("torch_attn", "IMPL") as library:
        library.impl("_varlen_attn", forward, "CPU")
        library.impl("_varlen_attn_out", lambda *_, **__: torch.zeros(2, 20), "CPU")
        library.impl("_varlen_attn_backward", lambda *_, **__: tuple(map(torch.zeros_like, given)), "CPU")
        torch.testing.assert_close([*twins_of(both), *twins_of(into_own)], [*exact, exact[0]])


@contextlib.contextmanager
def flash_attention_3(forward, backward):
    """The arguments of its two operators that matter here."""
    shared = "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, float? softmax_scale, bool {}, int window_size_left"
    with torch.library._scoped_library("flash_attn_3", "FRAGMENT") as library:
        library.define(
            f"_flash_attn_forward(Tensor q, Tensor k, Tensor v, {shared.format('causal')}) -> (Tensor, Tensor)"
        )
        library.define(
            "_flash_attn_backward(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, "
            f"Tensor(a!)? dq, Tensor(b!)? dk, Tensor(c!)? dv, {shared.format('is_causal')}) -> Tensor"
        )
        library.impl("_flash_attn_forward", forward, "CPU")
        library.impl("_flash_attn_backward", backward, "CPU")
        yield torch.ops.flash_attn_3


def test_flash_attention_3():
    (*given, cotangent), starts, exact = packed_attention()

    def both():
        results, gradients = (
            ops._flash_attn_forward(*given, starts, starts, 0.2, True, 2),
            [*map(torch.zeros_like, given)],
        )
        ops._flash_attn_backward(cotangent, *given, *results, *gradients, starts, starts, 0.2, True, 2)
        return [results[0], *gradients]

    with flash_attention_3(
        lambda q, *_: (torch.zeros_like(q), torch.zeros(2, 20)), lambda *_: torch.zeros(2, 128)
    ) as ops:
        torch.testing.assert_close(twins_of(both), exact)


@pytest.mark.parametrize("factor", [1, 2])
def test_the_backward_around_a_fused_attention_is_held_to_its_slope(factor):
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, *(results := ops._flash_attn_forward(x, x, x, None, None, 0.2, False, -1)))
            return results[0]

        @staticmethod
        def backward(ctx, cotangent):
            x, *results = ctx.saved_tensors
            gradients = [torch.zeros_like(x) for _ in range(3)]
            ops._flash_attn_backward(cotangent, x, x, x, *results, *gradients, None, None, 0.2, False, -1)
            return factor * sum(gradients)

    stand_ins = (lambda q, *_: (torch.zeros_like(q), torch.zeros(1, 2, 6)), lambda *_: torch.zeros(1))
    with flash_attention_3(*stand_ins) as ops, freebench.watch() as run:
        Attention.apply(torch.randn(1, 6, 2, 8, requires_grad=True)).backward(torch.randn(1, 6, 2, 8))
    assert ("wrong_gradient" in {each.kind for each in run.findings}) == (factor != 1)
    assert "other shape" not in run.coverage.skipped
