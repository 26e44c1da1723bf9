"""A healthy program is quiet."""

import functools

import freebench
import models
import pytest
import torch
from torch import nn
from torch.nn import functional

MODELS = [models.llama, models.gpt2, models.vit, models.resnet, models.Lstm, models.UNet]


@pytest.mark.parametrize("precision", ["float32", "autocast", "scaled float16"])
@pytest.mark.parametrize("make", MODELS)
def test_twenty_steps_give_no_finding(make, precision, monkeypatch):
    if make is models.Lstm and precision != "float32":  # oneDNN has no 16-bit LSTM on most CPUs
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    run, _ = models.train(make, precision, 20, freebench.watch)
    assert (run.findings, run.coverage.failed) == ([], {})
    assert run.coverage.checked > 2000


@pytest.mark.parametrize("layer", ["add_noise", "bit_noise", "improve_precision", "to_cpu"])
@pytest.mark.parametrize("precision", ["float32", "autocast"])
@pytest.mark.parametrize("make", [models.llama, models.gpt2, models.resnet])
def test_the_one_operator_layers_are_quiet_when_calibrated(make, precision, layer):
    run, _ = models.train(make, precision, 2, functools.partial(freebench.watch, perturb=layer))
    assert run.findings == []


def test_logged_metrics_and_statistics_near_zero_are_no_alarm():
    model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 10))
    with freebench.watch(model) as run:
        for _ in range(100):
            x, labels = torch.randn(16, 16), torch.randint(10, (16,))
            with torch.autocast("cpu", torch.bfloat16):
                logits = model(x)
                model[:2](x).mean().item()
            functional.cross_entropy(logits, labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1).item()
            (logits.argmax(-1) == labels).float().mean().item()
            (logits.mean() * 100).item()
            logits[0, 0].float().item()
            model.zero_grad()
            run.step()
    assert run.findings == []


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("noise", [0, 0.3])
def test_converging_until_the_gradient_vanishes_is_no_alarm(noise, autocast):
    model, x = nn.Linear(4, 1), torch.randn(256, 4)
    y = x.sum(1, keepdim=True) + noise * torch.randn(256, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    with freebench.watch(model) as run:
        for _ in range(60):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = functional.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
    assert run.findings == []


def test_a_spread_that_collapses_in_a_later_step_is_still_found():
    with freebench.watch() as run:
        for spread in (10, 10, 0.01):
            x = 80 + spread * torch.randn(64, 256)
            (x.square().mean(-1) - x.mean(-1).square()).abs().add(1e-5).rsqrt().tolist()
            run.step()
    assert [(finding.kind, finding.step) for finding in run.findings] == [("cancellation", 2)]


def vectors_of_either_sign():
    a = torch.randn(64, 8)
    return torch.linalg.svd(a, full_matrices=False), torch.linalg.eigh(a.T @ a)


def experts_that_gather_their_tokens():
    x, mixed = torch.randn(2048, 16), torch.zeros(2048, 16)
    with torch.autocast("cpu", torch.bfloat16):
        weights, chosen = nn.Linear(16, 4)(x).softmax(1).topk(2)
    for expert in range(4):
        rows, slots = torch.where(chosen == expert)
        mixed.index_add_(0, rows, x[rows] * weights[rows, slots, None])
    mixed.square().mean().backward()
    return mixed


def gradients_that_sum_to_zero():
    model = nn.Linear(16, 4)
    functional.cross_entropy(model(torch.randn(16, 16)), torch.randint(4, (16,))).backward()
    return [weight.grad.mean().item() for weight in model.parameters()]


def images_that_saturate():
    pixels = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8)
    brighter = (pixels * 1.5).clamp(0, 255).to(torch.uint8)
    noisy = (brighter + 40 * torch.randn(pixels.shape)).clamp(0, 255).round()
    return noisy, (noisy / 200).mul(255).add_(0.5).clamp_(0, 255).byte()


def beams_that_have_all_ended():
    scores = torch.randn(16, 6).log_softmax(-1) + torch.ones(16, 6) * -1e9
    return torch.randn(16, 6).gather(1, scores.topk(3).indices)


def sampling_from_sorted_logits():
    logits, order = (torch.randn(64, 32).bfloat16() @ torch.randn(32, 500).bfloat16() / 8).sort(descending=True)
    return torch.randn(500, 16)[order.gather(1, logits.float().softmax(-1).multinomial(1))]


def a_floor_that_guards_zeros():
    return (torch.rand(64, 8).add(1).half() * (torch.rand(64, 8) < 0.5)).clamp_min(torch.finfo(torch.half).tiny).log()


def a_packed_sequence_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        return nn.LSTM(4, 8)(nn.utils.rnn.pack_padded_sequence(torch.randn(5, 3, 4), [5, 3, 2]))


@pytest.mark.parametrize(
    "program",
    [
        vectors_of_either_sign,
        experts_that_gather_their_tokens,
        gradients_that_sum_to_zero,
        images_that_saturate,
        beams_that_have_all_ended,
        sampling_from_sorted_logits,
        a_floor_that_guards_zeros,
        a_packed_sequence_under_autocast,
    ],
)
def test_a_sound_idiom_is_quiet(program):
    with freebench.watch() as run:
        for _ in range(8):
            _kept = program()
            run.step()
    assert (run.findings, run.coverage.failed) == ([], {})
