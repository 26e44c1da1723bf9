"""Checking never changes the run (msprobe's fault 1)."""

import functools

import freebench
import models
import pytest
import torch
from helpers import LAYERS, assert_same_bits
from side_effects import PROGRAMS


@functools.cache
def unwatched(make, precision):
    return models.train(make, precision, steps=3)[1]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("make", [models.llama, models.gpt2, models.resnet])
def test_training_is_bit_identical(make, precision, layer):
    run, state = models.train(make, precision, 3, functools.partial(freebench.watch, perturb=layer, stage="both"))

    assert_same_bits(state, unwatched(make, precision))
    coverage = run.coverage
    assert coverage.failed == {}
    assert coverage.seen == coverage.checked + sum(coverage.skipped.values())
    assert coverage.checked > 50 or (layer, precision) == ("improve_precision", "float32")
    assert layer != "no_change" or run.findings == []


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_call_with_side_effects_has_them_once(program, layer):
    def results():
        torch.manual_seed(0)
        return dict(enumerate([*program(torch.randn(6, 8).bfloat16()), torch.get_rng_state()]))

    expected = results()
    with freebench.watch(perturb=layer, stage="both") as run:
        got = results()

    assert_same_bits(got, expected)
    assert run.coverage.failed == {}
    assert run.coverage.checked > 0
    assert layer != "no_change" or run.findings == []
