"""A healthy program is quiet."""

import functools

import models
import pytest
import torch
from torch import nn
from torch.nn import functional

import freebench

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
