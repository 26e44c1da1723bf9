"""Twins pass through quantisation: its cost is stated, sound quantisers are quiet, and unsound ones are named."""

import copy

import freebench
import pytest
import torch
import torch.nn.functional as F
from helpers import line_of, same_bits

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def distance(got, true):
    return float((got.detach().double() - true).norm() / true.norm())


def operands(dtype=torch.float32):
    return torch.randn(64, 64).to(dtype), torch.randn(64, 64).to(dtype)


def to_float8(x, largest, dtype=E4M3):
    scale = (largest / torch.finfo(dtype).max).float()
    scaled = (x / scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)  # saturates
    return scaled.to(dtype), scale  # cast


def float8(dtype):
    def product(x, w, largest):
        levels, scale = to_float8(x, largest, dtype)
        return (levels.float() * scale).to(x.dtype) @ w

    return product


def scaled_mm(x, w, largest):
    (a, a_scale), (b, b_scale) = to_float8(x, largest), to_float8(w.T.contiguous(), w.abs().amax().clone())
    return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=x.dtype)


def int_mm(x, w, largest):
    scale, w_scale = largest / 127, w.abs().amax(0) / 127
    levels = (x / scale).round().clamp(-127, 127).to(torch.int8)
    return torch._int_mm(levels, (w / w_scale).round().clamp(-127, 127).to(torch.int8)) * scale * w_scale


def with_a_shift_taken_out(x, w, largest):
    scale, w_scale = largest / 127, w.abs().amax(0) / 127
    a, b = ((each / by).round().clamp(-127, 127).to(torch.int8).int() for each, by in ((x, scale), (w, w_scale)))
    return ((a + 128) @ b - 128 * b.sum(0, dtype=torch.int32)) * scale * w_scale


def in_place_with_a_number(x, w, largest):
    scale = float(largest) / 127
    return x.div(scale).round_().clamp_(-128, 127).mul_(scale) @ w


def clamped_first(x, w, largest):
    scale = float(largest) / 127
    return (x / scale).clamp(-127, 127).round() * scale @ w


def in_two_clamps(x, w, largest):
    scale = float(largest) / 127
    return ((x / scale).round().add(128).clamp_min(0).clamp_max(255) - 128) * scale @ w


def with_zero_point(x, w, largest):
    scale = float(largest) / 127
    levels = (torch.round(x / scale) + 128).clamp(0, 255).to(torch.uint8)
    return (levels.to(x.dtype) - 128) * scale @ w


def straight_through(x, w, largest):
    scale = largest / 127
    return (x + ((x / scale).round().clamp(-127, 127) * scale - x).detach()) @ w


def rounded_straight_through(x, w, largest):
    v = x / (scale := float(largest) / 127)
    return (v + (v.round() - v).detach()).clamp(-127, 127) * scale @ w


def into_a_buffer(x, w, largest):
    levels = torch.empty(x.shape, dtype=torch.int8)
    levels.copy_((x / (largest / 127)).round().clamp(-127, 127))
    return levels.T.contiguous().T * (largest / 127) @ w


def fake_quantize(x, w, largest):
    return torch.fake_quantize_per_tensor_affine(x, float(largest) / 127, 0, -128, 127) @ w


def fake_quantize_by_channel(x, w, largest):
    scales, zeros = (largest.float() / 127).expand(64).contiguous(), torch.full([64], 128, dtype=torch.int32)
    return torch.fake_quantize_per_channel_affine(x.float(), scales, zeros, 1, 0, 255).to(x.dtype) @ w


def packed_weights(x, w, largest):
    scale = (largest / 127).expand(64).contiguous()
    levels = (x / scale[:, None]).round().clamp(-127, 127).to(torch.int8)
    return torch._weight_int8pack_mm(w.T.contiguous(), levels, scale).T


FORMATS = [E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
WAYS = {str(dtype): float8(dtype) for dtype in FORMATS} | {
    way.__name__: way
    for way in (
        scaled_mm, int_mm, with_a_shift_taken_out, in_place_with_a_number, clamped_first, in_two_clamps,
        with_zero_point, straight_through,
        rounded_straight_through, into_a_buffer, fake_quantize, fake_quantize_by_channel, packed_weights,
    )
}  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("shrunk", "kinds"), [(1, []), (5, ["quantization"])], ids=["sound", "stale"])
def test_the_cost_is_stated_and_only_a_stale_scale_is_a_finding(way, dtype, shrunk, kinds):
    x, w = operands(dtype)
    with freebench.watch() as run:
        y = WAYS[way](x, w, x.abs().max() / shrunk)
    assert same_bits(y, WAYS[way](x, w, x.abs().max() / shrunk))
    assert ([each.kind for each in run.findings], run.coverage.failed) == (kinds, {})
    assert run.accuracy[0].output_error == pytest.approx(distance(y, x.double() @ w.double()), rel=0.05)
    assert not run.accuracy[0].lower_bound
    assert all("saturate" in each.evidence and "scale that fits" in each.advice for each in run.findings)


def finding_of(function, *args):
    with freebench.watch() as run:
        _kept = function(*args)
    (finding,) = run.findings
    return finding


@pytest.mark.parametrize(
    ("rounded", "is_found"),
    [
        (lambda v: v, True),
        (torch.round, False),
        (lambda v: v + 0.5, False),
        (lambda v: v + torch.rand_like(v), False),
    ],
    ids=["truncated", "nearest", "half added", "stochastic"],
)
def test_truncation_is_found_where_its_bias_adds_up(rounded, is_found):
    def product(x, w):
        scale = x.amax(1, keepdim=True) / 255
        return rounded(x / scale).clamp(0, 255).to(torch.uint8).float() @ w * scale

    x, w = (1.2 * torch.randn(32, 512)).exp(), torch.rand(512, 32)
    with freebench.watch() as run:
        y = product(x, w)
    assert (distance(y, x.double() @ w.double()) > 0.04) == is_found
    assert [(each.kind, "truncated" in each.evidence) for each in run.findings] == [("quantization", True)] * is_found


def test_an_image_that_is_truncated_to_bytes_is_quiet():
    with freebench.watch() as run:
        _kept = (torch.rand(3, 32, 32) * 255).clamp(0, 255).to(torch.uint8).float() / 255 - 0.5
    assert run.findings == []


def test_saturation_is_counted_and_blamed_on_the_clamp():
    x, w = operands()
    finding = finding_of(float8(E4M3), x, w, torch.tensor(1.0))
    assert (finding.line, finding.dtype) == (line_of(to_float8, "saturates"), "float8_e4m3fn")
    assert f"{(x.abs() > 1.03).float().mean():.0%} of the values saturate" in finding.evidence


@pytest.mark.parametrize(("axis", "word"), [(0, "row"), (1, "column")])
def test_an_outlier_gets_the_granularity_that_mends_it(axis, word):
    x, w = operands()
    x.select(axis, 7).mul_(100)
    finding = finding_of(int_mm, x, w, x.abs().max())
    assert finding.kind == "quantization"
    assert f"{((x / x.abs().max() * 127).round() == 0).float().mean():.0%} of the values become 0" in finding.evidence
    assert f"one scale for each {word}" in finding.advice


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("levels", [torch.int8, E4M3], ids=str)
@pytest.mark.parametrize(
    ("restore", "count"),
    [
        (lambda q, scale: q * scale[:, None], 0),
        (lambda q, scale: (q.T * scale).T, 0),
        (lambda q, scale: (scale * q.T.contiguous()).T, 0),
        (lambda q, scale: q * scale, 1),
        (lambda q, scale: scale[None] * q, 1),
    ],
)
def test_levels_that_are_scaled_back_along_another_axis_are_found(restore, count, levels, dtype):
    w = (torch.randn(64, 64) * torch.randn(64, 1).exp()).to(dtype)
    with freebench.watch() as run:
        scale = w.abs().amax(1) / 120
        scaled = w / scale[:, None]
        restored = restore((scaled if levels.is_floating_point else scaled.round()).to(levels).to(dtype), scale)
    error = distance(restored, w.double())
    assert (error > 0.1, run.coverage.failed) == (bool(count), {})
    assert [(each.kind, each.error) for each in run.findings] == [("quantization", pytest.approx(error, 0.05))] * count
    assert all("shape" in each.advice for each in run.findings)


def test_a_scale_on_the_wrong_axis_is_said_to_be():
    def product(x, w):
        scale = x.abs().amax(1) / 127
        return (x / scale).round().clamp(-127, 127) * scale @ w

    x, w = operands()
    assert "along the other axis" in finding_of(product, x * torch.logspace(-1, 1, 64)[:, None], w).advice


def test_a_level_that_wraps_is_a_finding():
    def wrapped(x):
        scale = x.abs().max() / 128
        return (x / scale).round().to(torch.int8) * scale

    assert "wrap" in finding_of(wrapped, torch.randn(16, 16).abs()).evidence


def test_a_scale_that_overflows_is_said_to():
    def restored(x):
        scale = 448 / x.abs().max()  # culprit
        return (x * scale).clamp(-448, 448).to(E4M3).to(x.dtype) / scale

    finding = finding_of(restored, torch.randn(64, 64).half() / 1024)
    assert (finding.kind, finding.line, finding.advice) == (
        "quantization", line_of(restored), "Compute and keep the scale in float32.",
    )  # fmt: skip


def test_what_a_later_norm_brings_to_light_is_the_quantisers():
    def normalised(x, w):
        return F.rms_norm(int_mm(x, w, x.abs().max()), [64])

    x, w = operands()
    x[7] *= 300
    finding = finding_of(normalised, x, w)
    assert (finding.kind, "one scale for each row" in finding.advice) == ("quantization", True)


def test_a_scale_that_overflows_in_small_rows_is_remembered():
    def normalised(x):
        scale = 448 / x.abs().amax(1, keepdim=True)  # culprit
        return F.normalize((x * scale).clamp(-448, 448).to(E4M3).to(x.dtype) / scale, eps=1e-4)

    x = torch.randn(64, 64).half()
    x[::2] /= 1000
    assert finding_of(normalised, x).line == line_of(normalised)


class RoundGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dtype):
        ctx.dtype = dtype
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        levels, scale = to_float8(gradient, gradient.abs().max(), ctx.dtype)
        return levels.float() * scale, None


@pytest.mark.parametrize(("dtype", "kinds"), [(E4M3, ["quantization"]), (E5M2, [])])
def test_gradients_of_a_wide_range_need_e5m2(dtype, kinds):
    x, gains = torch.randn(64, 64, requires_grad=True), torch.full([64, 64], 1e-6)
    gains[range(64), range(64)] = 1
    with freebench.watch() as run:
        (RoundGradient.apply(x / gains, dtype) * gains).backward(torch.randn(64, 64))
    assert [(each.kind, each.stage, "float8_e5m2" in each.advice) for each in run.findings] == [
        (kind, "backward", True) for kind in kinds
    ]


@pytest.mark.parametrize(("root", "kinds"), [(1, ["quantization"]), (4, [])])
def test_optimizer_state_keeps_its_twin_from_step_to_step(root, kinds):
    weight, sizes = torch.zeros(64, 64), torch.logspace(-2, 0, 64)
    levels, scale = torch.zeros(64, 64, dtype=torch.uint8), torch.ones(())
    with freebench.watch() as run:
        for _ in range(3):
            gradient = sizes * torch.randn(64, 64).sign()
            power = (levels * scale) ** root
            weight -= gradient / (power.sqrt() + 1e-4) * (power.max() > 0)
            stored = (0.9 * power + 0.1 * gradient**2) ** (1 / root)
            scale = stored.max() / 255
            levels.copy_((stored / scale).round())
            run.step()
    assert [each.kind for each in run.findings] == kinds


def periodic(x):
    return (x - 3 * torch.round(x / 3)).square().sum(-1).rsqrt()


def interpolated(x):
    position = x * 20
    left = position.floor().clamp(0, 31)
    return position - left


def binned(x):
    bins = ((x - x.min()) / (x.max() - x.min()) * 7).round()
    return F.one_hot(bins.long(), 8).float().mean(0) + (bins == 3).float().mean()


def clipped(x):
    return (x * 10).clamp(-6, 6).tanh()


@pytest.mark.parametrize("function", [periodic, interpolated, binned, clipped])
def test_other_roundings_and_clamps_are_arithmetic(function):
    x = 4 * torch.randn(64, 8)
    with freebench.watch() as run:
        _kept = function(x)
    assert (run.findings, run.notes, run.coverage.failed) == ([], [], {})
    assert run.accuracy[0].output_error < 1e-5


def test_levels_that_are_packed_make_the_error_a_lower_bound():
    x = torch.randn(64, 64)
    with freebench.watch() as run:
        scale = x.abs().max() / 7
        levels = (x / scale).round().to(torch.int8)
        _kept = ((levels << 4) >> 4) * scale
    assert (run.findings, list(run.accuracy[0].lower_bound)) == ([], ["quantised values that were packed or looked up"])


def test_an_observer_of_torch_is_followed():
    quantizer, x = torch.ao.quantization.FusedMovingAvgObsFakeQuantize(), torch.randn(64, 64)
    plain = copy.deepcopy(quantizer)(x)
    with freebench.watch() as run:
        y = quantizer(x)
    assert same_bits(y, plain)
    assert (run.findings, run.coverage.failed) == ([], {})
    assert run.accuracy[0].output_error == pytest.approx(distance(y, x.double()), rel=0.01)


@pytest.mark.parametrize("options", [{"handler": "fix"}, {"perturb": "improve_precision"}], ids=str)
def test_the_other_modes_leave_quantisation_as_it_is(options):
    x, w = operands()
    with freebench.watch(**options) as run:
        y = scaled_mm(x, w, x.abs().max())
    assert distance(y, scaled_mm(x, w, x.abs().max()).double()) < 0.005
    assert run.coverage.skipped["float8"] > 0


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("way", ["scaled_mm", "int_mm"])
def test_twins_pass_through_compiled_quantisers(way):
    x, w = operands()
    compiled, true = torch.compile(WAYS[way]), x.double() @ w.double()
    with freebench.watch() as run:
        y = compiled(x, w, x.abs().max())
        run.step()
        _kept = compiled(x, w, x.abs().max() / 5)
    assert run.accuracy[0].output_error == pytest.approx(distance(y, true), rel=0.05)
    assert ([(each.kind, each.step) for each in run.findings], run.coverage.failed) == ([("quantization", 1)], {})
