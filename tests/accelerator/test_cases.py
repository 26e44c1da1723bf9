"""The CPU's fault cases and healthy models, on a device."""

import functools

import freebench
import models
import pytest
import torch
from helpers import EVERYDAY_FAULTS, LAYERS, assert_same_bits
from scoring import faults
from side_effects import PROGRAMS

MODELS = [models.llama, models.gpt2, models.vit, models.resnet, models.Lstm, models.UNet]


@functools.cache
def totals(*where):
    scores = [faults.marks_on(path, *where) for path in EVERYDAY_FAULTS]
    return {mark: sum(each[mark] for each in scores) for mark in scores[0]}


def test_the_fault_cases_score_within_one_of_the_cpus(device):
    here, cpu = totals(device), totals()
    assert here["false"] == cpu["false"]
    assert all(here[mark] >= cpu[mark] - 1 for mark in cpu), (here, cpu)


def test_they_are_found_from_numbers_alone_too(device):
    here, cpu = totals(device, 1), totals()
    assert here["false"] == cpu["false"]
    assert here["found"] >= cpu["found"] - 1


def assert_quiet_and_unchanged(make, precision, device, steps=5, options=None, **optimizer):
    watch = functools.partial(freebench.watch, **options or {})
    run, state = models.train(make, precision, steps, watch, device, **optimizer)
    assert_same_bits(state, models.train(make, precision, steps, None, device, **optimizer)[1])
    assert (run.findings, run.coverage.failed, run.coverage.skipped.get("no kernel")) == ([], {}, None)
    return run


@pytest.mark.parametrize("precision", ["float32", "autocast", "scaled float16"])
@pytest.mark.parametrize("make", MODELS)
def test_a_healthy_model_is_quiet_and_unchanged(make, precision, device):
    assert assert_quiet_and_unchanged(make, precision, device).coverage.checked > 200


@pytest.mark.parametrize("precision", ["float32", "autocast"])
@pytest.mark.parametrize("kind", ["WITHOUT_FLOAT64", "WITH_FUSED_KERNEL"])
def test_so_it_is_on_the_other_kinds_of_device(kind, precision, sim):
    assert assert_quiet_and_unchanged(models.vit, precision, getattr(sim, kind), 2).coverage.checked > 100


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("make", [models.llama, models.vit])
def test_training_is_bit_identical_under_every_layer(make, layer, device):
    run, state = models.train(make, "bfloat16", 3, functools.partial(freebench.watch, perturb=layer), device)
    assert_same_bits(state, models.train(make, "bfloat16", 3, None, device)[1])
    assert run.coverage.failed == {}
    assert layer != "no_change" or run.findings == []


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("program", [each for each in PROGRAMS if each.__name__ != "random_operators"])
def test_a_call_with_side_effects_has_them_once(program, layer, device):
    def results(step=lambda: None):
        torch.manual_seed(0)
        made = []
        for _ in range(2):
            with torch.device(device):
                made += program(torch.randn(6, 8).bfloat16())
            step()
        return dict(enumerate([*(each.cpu() for each in made), torch.get_device_module(device).get_rng_state()]))

    expected = results()
    with freebench.watch(perturb=layer) as run:
        got = results(run.step)
    assert_same_bits(got, expected)
    assert run.coverage.failed == {}


@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
def test_the_stated_error_is_that_which_the_cpu_states(precision, device):
    here, cpu = (models.train(models.vit, precision, 2, freebench.watch, each)[0].accuracy for each in (device, "cpu"))
    assert [(each.wide_dtype, each.lower_bound) for each in here] == [("float32", ())] * 2
    assert [each.gradient_error for each in here] == pytest.approx([each.gradient_error for each in cpu], rel=0.3)
    assert max(each.parameter_error for each in here) < 0.1


def overflow(x, bad):
    return (x * (300 if bad else 1)).half().square().float().mean()


def rounding(x, bad):
    positions = torch.arange(4000.0, device=x.device)
    return (positions.bfloat16().float() if bad else positions).cos()


def cancellation(x, bad):
    y = x + (3000 if bad else 0)
    return y.square().mean(-1) - y.mean(-1).square()


def masked(x, _bad):
    return (x + torch.full_like(x, -torch.inf).triu(1)).softmax(-1) * x.gt(0)


def sites(function, faulty, device, **options):
    x = torch.randn(64, 64).to(device)
    with freebench.watch(**options) as run:
        for step in range(6):
            _kept = function(x, step in faulty)
            run.step()
    return [(each.kind, each.api, each.step, each.count) for each in run.findings]


@pytest.mark.parametrize(("function", "count"), [(overflow, 1), (rounding, 1), (cancellation, 1), (masked, 0)])
def test_a_fault_from_a_later_step_on_is_the_cpus_finding(function, count, device):
    found = sites(function, range(2, 6), device)
    assert found == sites(function, range(2, 6), "cpu")
    assert len(found) == count


def test_a_fault_that_comes_once_is_found_under_either_kind_of_layer(device):
    expected = [("overflow", "aten.square.0.forward", 3, 1)]
    assert sites(overflow, [3], device) == sites(overflow, [3], device, perturb="improve_precision") == expected
