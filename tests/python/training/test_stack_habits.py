"""What DeepSpeed, Megatron, apex and bitsandbytes do, in a few lines each. tests/stacks has the real packages."""

import copy
import ctypes

import freebench
import pytest
import torch
from helpers import line_of
from torch import nn


def raw_write(target, values):
    """As a pybind11 kernel does it."""
    data = values.astype(target.detach().numpy().dtype).tobytes()
    ctypes.memmove(target.data_ptr(), data, len(data))
    return target


def mlp(width=32, dtype=torch.bfloat16):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)).to(dtype)


def flat_gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters()]).double()


@pytest.mark.parametrize("passes", [1, 4])
@pytest.mark.parametrize("width", [32, 256])
def test_gradients_that_a_hook_adds_to_a_flat_buffer_have_their_true_error(width, passes):
    model, batches = mlp(width), torch.randn(passes, 16, width).bfloat16()
    wide, sizes = copy.deepcopy(model).double(), [each.numel() for each in model.parameters()]
    buffer = torch.zeros(sum(sizes))

    def take(weight):
        weight.main_grad.add_(weight.grad)
        weight.grad = None

    for weight, part in zip(model.parameters(), buffer.split(sizes), strict=True):
        weight.main_grad = part.view_as(weight)
        weight.register_post_accumulate_grad_hook(take)
    with freebench.watch(model) as run:
        for x in batches:
            model(x).float().square().mean().backward()
    for x in batches:
        wide(x.double()).square().mean().backward()
    (step,), exact = run.accuracy, flat_gradient(wide)
    assert step.gradient_error == pytest.approx(float((buffer - exact).norm() / exact.norm()), rel=0.1)
    assert (step.lower_bound, step.parameter in dict(model.named_parameters()), run.findings) == ((), True, [])
    assert step.floor > 0


def test_a_hook_on_a_leaf_is_part_of_its_gradient():
    model, x = mlp(), torch.randn(16, 32).bfloat16()
    model[0].weight.register_hook(lambda gradient: (gradient + 1) - 1)  # culprit
    with freebench.watch(model) as run:
        model(x).float().square().mean().backward()
    assert (run.accuracy[0].parameter, [each.kind for each in run.findings]) == ("0.weight", ["cancellation"])


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_an_optimizer_that_is_stepped_for_each_group_ends_one_iteration(groups):
    model = mlp(dtype=torch.float32)
    weights = list(model.parameters())
    optimizer = torch.optim.SGD([{"params": weights[each::groups]} for each in range(groups)], 0.1)
    all_groups = optimizer.param_groups
    with freebench.watch(model) as run:
        for _ in range(5):
            model(torch.randn(4, 32)).square().mean().backward()
            for group in all_groups:
                optimizer.param_groups = [group]
                optimizer.step()
            model.zero_grad()
    assert [each.step for each in run.accuracy if each.gradient_error] == list(range(5))
    assert run._report()["steps"] == 5


def test_an_optimizer_whose_weights_are_replaced_still_ends_each_step():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
    weights = [torch.ones(4, requires_grad=True) for _ in range(4)]
    with freebench.watch() as run:
        for weight in weights:
            optimizer.param_groups[0]["params"] = [weight]
            weight.square().sum().backward()
            optimizer.step()
    assert run._report()["steps"] == 4


def scaled_training(looks, gains=(1,) * 12, **options):
    """`looks` says whether the gradients have overflowed."""
    model, scale, skipped = mlp(dtype=torch.float16), 2.0**26, 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with freebench.watch(model, **options) as run:
        for gain in gains:
            y = model(torch.randn(16, 32).half()) * gain  # culprit
            (y.float().square().mean() * scale).backward()
            if looks([each.grad for each in model.parameters()], scale):
                scale, skipped = scale / 16, skipped + 1
            else:
                torch._foreach_div_([each.grad for each in model.parameters()], scale)
                optimizer.step()
            optimizer.zero_grad()
    return run, skipped


def with_plain_operators(gradients, _scale):
    return any(not each.float().sum().isfinite() for each in gradients)


def with_torchs_check(gradients, scale):
    found = torch.zeros(1)
    torch._amp_foreach_non_finite_check_and_unscale_(
        [each.float() for each in gradients], found, torch.tensor([1 / scale])
    )
    return found.item() > 0


@pytest.mark.parametrize("options", [{}, {"catch_nan": True}, {"stop_on_nan": True}], ids=str)
def test_an_overflow_whose_gradients_are_thrown_away_is_a_loss_scalers(options):
    run, skipped = scaled_training(with_plain_operators, **options)
    assert (run.findings, skipped > 0) == ([], True)
    assert any("loss scaler" in each.advice for each in run.notes)


@pytest.mark.parametrize("options", [{}, {"catch_nan": True}], ids=str)
def test_one_that_goes_into_the_weights_is_a_finding(options):
    run, _ = scaled_training(lambda *_: False, **options)
    assert (run.findings[0].kind, run.findings[0].step) == ("overflow", 0)


def test_and_the_run_stops_before_it_does():
    with pytest.raises(FloatingPointError, match="step 0") as stopped:
        scaled_training(lambda *_: False, stop_on_nan=True)
    assert all(each.isfinite().all() for each in stopped.traceback[1].locals["model"].parameters())


def test_a_scaler_that_has_skipped_once_excuses_no_later_overflow_in_forward():
    run, _ = scaled_training(with_torchs_check, gains=(1, 1, 1, 1, 1e6))
    assert [(each.kind, each.line) for each in run.findings] == [("overflow", line_of(scaled_training))]


@pytest.mark.parametrize("returns", [lambda _: None, torch.zeros_like, lambda w: torch.empty_like(w)[...]])
@pytest.mark.parametrize("has_buffer", [False, True])
def test_a_gradient_that_a_kernel_adds_to_main_grad_is_unseen_and_not_wrong(has_buffer, returns):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return x @ weight

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ ctx.saved_tensors[0].T, returns(ctx.saved_tensors[0]) if has_buffer else None

    x, weight = torch.randn(8, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True)
    if has_buffer:
        weight.main_grad = torch.zeros(16, 16)
    with freebench.watch() as run:
        Product.apply(x, weight).square().sum().backward()
    assert [each.kind for each in run.findings] == ["wrong_gradient"] * (not has_buffer)
    assert ("kernels that bypass the dispatcher" in run.accuracy[0].lower_bound) == has_buffer


class Fused(torch.optim.Optimizer):
    def __init__(self, weights, write):
        super().__init__(weights, {})
        self.write = write

    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.write(weight)


@pytest.mark.parametrize(
    ("write", "count"),
    [
        (lambda weight: raw_write(weight, weight.detach().numpy() - 0.01), 3),
        (lambda weight: weight.data.sub_(0.01), None),
        (lambda weight: setattr(weight, "data", weight.data - 0.01), None),
        (lambda _: None, None),
    ],
)
def test_an_update_that_bypasses_the_dispatcher_is_counted(write, count):
    model = mlp(dtype=torch.float32)
    optimizer = Fused(model.parameters(), write)
    with freebench.watch(model) as run:
        for _ in range(3):
            model(torch.randn(4, 32)).square().mean().backward()
            optimizer.step()
    assert run.coverage.unseen.get("updates by kernels that bypass the dispatcher") == count


def test_a_nan_from_such_a_kernel_is_named_at_the_line_that_calls_it():
    def forward(x):
        y = raw_write(torch.empty_like(x), x.numpy() * float("nan"))  # culprit
        return nn.Linear(8, 8)(y).sum()

    with freebench.watch(catch_nan=True) as run:
        forward(torch.ones(8)).backward()
    (finding,) = run.findings
    assert (finding.line, "no operator had written" in finding.evidence) == (line_of(forward), True)


@torch.library.custom_op("subject::unpacked_product", mutates_args=())
def unpacked_product(x: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    levels = torch.frombuffer(bytearray(ctypes.string_at(codes.data_ptr(), 64 * 64)), dtype=torch.int8)
    return x @ levels.view(64, 64).to(x.dtype)


@torch.library.custom_op("subject::lossy_variance", mutates_args=())
def lossy_variance(x: torch.Tensor) -> torch.Tensor:
    return x.square().mean(-1) - x.mean(-1).square()


@pytest.mark.parametrize("layer", ["shadow", "improve_precision"])
def test_an_operator_that_reads_bytes_has_no_wide_kernel_but_one_that_loses_all_digits_has(layer):
    x, codes = torch.randn(8, 64).bfloat16(), torch.randint(-60, 60, (64 * 64,), dtype=torch.int8).view(torch.bfloat16)
    shifted = (torch.randn(256, 64) + 100).bfloat16()
    with freebench.watch(perturb=layer) as run:
        _kept = unpacked_product(x, codes), unpacked_product(x, codes), lossy_variance(shifted)
    assert ([each.api for each in run.findings], run.coverage.skipped["no kernel"]) == (
        ["subject.lossy_variance.0.forward"],
        2,
    )


def test_a_kernel_that_leaves_its_float64_result_unwritten_has_no_wrong_gradient():
    @torch.library.custom_op("subject::tripled", mutates_args=())
    def tripled(x: torch.Tensor) -> torch.Tensor:
        return x.flip(0) * 1e9 if x.dtype == torch.float64 else x * 3

    class Tripled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: tripled(x))
        backward = staticmethod(lambda _, gradient: gradient * 3)

    with freebench.watch() as run:
        Tripled.apply(torch.randn(64).bfloat16().requires_grad_()).square().sum().backward()
    assert (run.findings, run.coverage.skipped["no kernel"]) == ([], 1)


def test_a_float32_scale_does_not_send_a_16_bit_operator_to_float64():
    @torch.library.custom_op("subject::scaled_square", mutates_args=())
    def scaled_square(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        assert scales.dtype == torch.float32
        return x.square() * scales.to(x.dtype)

    with freebench.watch() as run:
        _kept = scaled_square(torch.tensor([1.0, 300.0]).half(), torch.full((2,), 0.01))
    assert [each.kind for each in run.findings] == ["overflow"]


def test_catch_nan_starts_no_accelerator(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: asked.append(1))
    with freebench.watch(catch_nan=True):
        torch.ones(2).exp()
    assert asked == []


@pytest.mark.parametrize(("to", "chosen"), [("float8_e4m3fn", ["0"]), ("int8", ["0", "1"])])
def test_a_plan_gives_torchao_no_float8_layer_that_a_gpu_refuses(to, chosen, recwarn):
    model, plan = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 10)), freebench.Plan(lowered=(("[01]", to),))
    assert [path for path, module in model.named_modules() if plan.module_filter(module, path)] == chosen
    assert ["10 outputs" in str(each.message) for each in recwarn] == [True] * (2 - len(chosen))
