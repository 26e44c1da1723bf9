"""run.accuracy and its shares, against float64 copies that run without freebench."""

import copy
import io
import json
import math
from pathlib import Path

import freebench
import pytest
import torch
from torch import nn
from torch.nn import functional


def distance(got, true):
    return float((got.detach().double() - true).norm() / true.norm())


def gradient(model):
    return torch.cat([each.grad.double().flatten() for each in model.parameters()])


def convolutional(activation):
    layers = [nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), activation, nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), activation]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(200, 10), nn.Tanh()), torch.randn(16, 3, 16, 16)


MODELS = {
    "relu": lambda: convolutional(nn.ReLU(inplace=True)),
    "silu in place": lambda: convolutional(nn.SiLU(inplace=True)),
    "hardswish": lambda: convolutional(nn.Hardswish()),
    "hardsigmoid": lambda: convolutional(nn.Hardsigmoid()),
    "attention": lambda: (nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True), torch.randn(4, 8, 32)),
}


def loss_of(output):
    return (output * torch.arange(output.numel()).remainder(7).view_as(output)).square().mean()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", MODELS)
def test_each_error_is_that_against_a_float64_copy(name, dtype):
    model, x = (each.to(dtype) for each in MODELS[name]())
    exact = copy.deepcopy(model).double()
    true_output = exact(x.double())
    loss_of(true_output).backward()
    with freebench.watch(model, explain=True) as run:
        output = model(x)
        loss = loss_of(output)
        loss.backward()
    (step,) = run.accuracy
    own = {
        path: distance(weight.grad, true.grad)
        for (path, weight), true in zip(model.named_parameters(), exact.parameters(), strict=True)
    }
    assert step.gradient_error == pytest.approx(distance(gradient(model), gradient(exact)), rel=1e-3)
    assert step.output_error == pytest.approx(distance(output, true_output.detach()), rel=1e-3)
    assert step.loss_error == pytest.approx(distance(loss, loss_of(true_output).detach()), rel=1e-3)
    assert (step.parameter, step.parameter_error) == (max(own, key=own.get), pytest.approx(max(own.values()), rel=1e-3))
    assert (step.lower_bound, run.findings, run.coverage.failed) == ((), [], {})
    total = step.from_branches + sum(site.share for site in step.shares)
    assert total == pytest.approx(1, abs=0.01), "a kernel has ended the sweep"


@pytest.mark.parametrize("keeps_gradients", [False, True])
def test_accumulated_and_scaled_gradients_count_as_the_optimizer_gets_them(keeps_gradients):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).bfloat16()
    batches, optimizer = torch.randn(24, 8, 16).bfloat16(), torch.optim.SGD(model.parameters(), 0.1)
    pairs = []
    with freebench.watch(model) as run:
        for _ in range(2):
            optimizer.zero_grad(set_to_none=not keeps_gradients)
            for x in batches:
                (1024 * loss_of(model(x))).backward()
            pairs.append((copy.deepcopy(model), [each.grad.tolist() for each in model.parameters()]))
            optimizer.step()
    for step, (before, gradients) in zip(run.accuracy, pairs, strict=True):
        exact = before.double()
        for x in batches:
            (1024 * loss_of(exact(x.double()))).backward()
        got = torch.cat([torch.tensor(each).flatten() for each in gradients])
        assert step.gradient_error == pytest.approx(distance(got, gradient(exact)), rel=1e-3)


class Offset(nn.Module):
    """Its result is large, but only the differences within it matter: as with the logits of GPT-2."""

    def __init__(self, offset):
        super().__init__()
        self.body, self.head = nn.Linear(32, 32), nn.Linear(32, 64)
        nn.init.constant_(self.head.bias, offset)

    def forward(self, x, wide=False):
        hidden = self.body(x).tanh()
        weights = self.head.weight.float(), self.head.bias.float()
        logits = functional.linear(hidden.float(), *weights) if wide else self.head(hidden)
        return logits.float().log_softmax(-1)[:, :32].square().mean()


@pytest.mark.parametrize(("offset", "is_large"), [(0, False), (100, True)])
def test_the_site_with_most_of_the_error_is_found_and_widening_it_removes_that(offset, is_large):
    model, x = Offset(offset).bfloat16(), torch.randn(64, 32).bfloat16()
    runs = []
    for wide in (False, True):
        model.zero_grad()
        with freebench.watch(model) as run:
            model(x, wide).backward()
        runs.append(run)
    before, after = (run.accuracy[0] for run in runs)
    assert runs[0].findings == []  # one rounding of the bias moves it as far
    assert bool(before.shares) == is_large
    if is_large:
        assert (before.shares[0].module, before.shares[0].share > 0.8) == ("head", True)
        assert after.gradient_error < before.gradient_error / 4
        assert "comes from module head (test_accuracy.py:" in runs[0].summary().splitlines()[0]


def test_relus_that_fall_the_other_way_are_stated_and_no_finding():
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU())))
    with freebench.watch(model.bfloat16()) as run:
        loss_of(model(torch.randn(256, 64).bfloat16()) + 1).backward()
    assert (run.accuracy[0].gradient_error > 2**-5, run.accuracy[0].from_branches > 0.8, run.findings) == (
        True,
        True,
        [],
    )
    assert "ReLUs and maxima" in run.summary()


class Routed(nn.Module):
    def __init__(self, gap):
        super().__init__()
        self.gap, self.experts = gap, nn.Parameter(torch.randn(2, 8, 8))

    def forward(self, x):
        scores = torch.stack([x[:, 0] * 0 + 1, x[:, 0].abs() * self.gap + 1], 1)
        chosen = scores.topk(1).indices[:, 0]
        return sum((x[chosen == i] @ expert).square().sum() for i, expert in enumerate(self.experts))


@pytest.mark.parametrize(("gap", "flips"), [(1e-4, True), (-100, False)])
def test_a_router_that_flips_for_a_few_tokens_is_found_and_makes_the_error_a_lower_bound(gap, flips):
    model = Routed(gap).bfloat16()
    with freebench.watch(model) as run:
        model((torch.randn(4, 8).abs() + 1).bfloat16().requires_grad_()).backward()
    assert run.accuracy[0].lower_bound == ("routing that changes shapes",) * flips
    assert any("routing" in each.reached for each in run.findings) == flips
    assert ("at least" in run.summary()) == flips


def test_what_the_twins_could_not_follow_is_named():
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(32, 32), nn.Tanh()))).bfloat16()
    with freebench.watch(model, ops="linear") as run:
        loss_of(model(torch.randn(64, 32).bfloat16())).backward()
    assert "unchecked calls" in " ".join(run.accuracy[0].lower_bound)


def test_a_model_that_is_first_made_without_values_has_no_lower_bound():
    with freebench.watch() as run:
        with torch.device("meta"):
            model = nn.Linear(32, 32)
            (torch.arange(8.0) / 8).exp(), torch.ones(4, 4).tril(), nn.init.trunc_normal_(model.weight)
        model.load_state_dict(nn.Linear(32, 32).bfloat16().state_dict(), assign=True)
        loss_of(model(torch.randn(64, 32).bfloat16())).backward()
    assert (run.coverage.skipped["no data"] > 0, run.accuracy[0].lower_bound) == (True, ())


def test_float16_gradients_that_underflow_are_one_finding_and_a_loss_scale_mends_it():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6))).half()
    for scale, advice in ((2e-4, ["Scale the loss up"]), (64, [])):
        model.zero_grad()
        with freebench.watch(model) as run:
            (model(torch.randn(64, 32).half()).float().square().mean() * scale).backward()
        assert [each.advice[:17] for each in run.findings] == advice


def variance(x):
    return (x * x).mean(0) - x.mean(0) ** 2


@pytest.mark.parametrize("offset", [0, 3000])
def test_a_wrong_result_that_is_only_saved_is_found_with_the_calls_that_led_there(offset):
    with freebench.watch() as run:
        variance(torch.randn(256, 64))
        torch.save(variance(offset + torch.randn(256, 64)), io.BytesIO())
    assert len(run.findings) == bool(offset)
    for finding in run.findings:
        caller, last = finding.stack[-2:]
        assert last == (finding.file, finding.line, "variance")
        assert "torch.save" in Path(caller.file).read_text().splitlines()[caller.line - 1]


@pytest.mark.parametrize("is_empty", [False, True])
def test_a_nan_step_that_the_program_skips_is_found(is_empty):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with freebench.watch(model) as run:
        for step in range(3):
            mask = torch.full((8, 1), not (is_empty and step == 1))
            loss = (model(torch.randn(8, 4)) * mask).square().sum() / mask.sum()
            if loss.isfinite():
                loss.backward()
                optimizer.step()
    assert [each.kind for each in run.findings] == ["nan"] * is_empty


def clamped_overflow(dtype):
    x = (300 * torch.randn(32, 64)).to(dtype)
    limit = torch.tensor(torch.finfo(dtype).max - 1000)
    return (x * 200).clamp(-limit, limit).float()


def bound_by_eps(dtype):
    return (2 * torch.randn(32, 500)).to(dtype).softmax(-1).clamp(min=torch.finfo(dtype).eps).log()


def rare_event(dtype):
    return torch.rand(1 << 20, dtype=dtype) < 0.0003


@pytest.mark.parametrize(
    ("function", "dtype", "kind"),
    [
        (clamped_overflow, torch.float16, "overflow"),
        (bound_by_eps, torch.bfloat16, "rounding"),
        (rare_event, torch.bfloat16, "rounding"),
    ],
)
def test_what_a_dtype_brings_into_the_program_is_found(function, dtype, kind):
    for each, kinds in ((dtype, [kind]), (torch.float32, [])):
        with freebench.watch() as run:
            function(each).tolist()
        assert [finding.kind for finding in run.findings] == kinds


def test_a_common_event_needs_no_fine_grid():
    with freebench.watch() as run:
        (torch.rand(1 << 20, dtype=torch.bfloat16) > 0.1).tolist()
    assert run.findings == []


def test_a_norm_that_sums_its_bias_gradient_in_16_bits_is_an_inaccurate_kernel():
    norm = nn.LayerNorm(64).bfloat16()
    with freebench.watch(norm) as run:
        norm(torch.randn(4096, 64).bfloat16()).sum().backward()
    is_wrong = norm.bias.grad[0].item() != 4096  # torch may mend it
    assert [(each.kind, bool(each.reproducer)) for each in run.findings] == [("inaccurate_kernel", True)] * is_wrong


def test_a_step_without_backward_has_an_output_error_and_an_infinite_one_is_stored():
    model = nn.Linear(8, 8).half()
    with freebench.watch(model) as run, torch.no_grad():
        for scale in (1, 1e9):
            model((scale * torch.randn(4, 8)).half())
            run.step()
    assert [(each.step, each.gradient_error, math.isinf(each.output_error)) for each in run.accuracy] == [
        (0, None, False),
        (1, None, True),
    ]
    stored = json.loads(Path("freebench-out/report.json").read_text())["accuracy"]
    assert (stored[1]["output_error"], stored[1]["loss_error"]) == ("inf", None)


def test_a_loss_that_is_zero_in_exact_arithmetic_has_no_stated_error():
    model, rewards = torch.nn.Linear(4, 1), torch.rand(37)
    with freebench.watch(model) as run:
        log_probabilities = model(torch.randn(37, 4))[:, 0]
        ratios = (log_probabilities - log_probabilities.detach()).exp()
        (ratios * (rewards - rewards.mean())).mean().backward()
    assert (run.accuracy[0].loss_error, run.accuracy[0].gradient_error < 1e-5) == (None, True)
