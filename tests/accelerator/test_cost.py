"""What checking costs on a device, in the simulation's counts."""

import freebench
import models
import pytest
import torch
from costs import counts_of_steps, mlp


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("make", [mlp, models.llama, models.vit])
def test_a_checked_step_makes_at_most_ten_times_the_launches_and_one_more_wait(make, autocast, sim):
    plain, checked = (counts_of_steps(sim, make, autocast, options)[-1] for options in (None, {}))
    assert checked["launches"] <= 10 * plain["launches"]
    assert checked["waits"] == plain["waits"] + 1


@pytest.mark.parametrize("layer", ["improve_precision", "add_noise", "no_change"])
def test_the_other_layers_wait_once_too(layer, sim):
    plain, checked = (counts_of_steps(sim, mlp, True, options)[-1] for options in (None, {"perturb": layer}))
    assert checked["waits"] == plain["waits"] + 1


def test_a_step_beyond_the_budget_never_waits(sim):
    assert [each["waits"] for each in counts_of_steps(sim, mlp, False, {"budget": "0.001%"}, 6)[2:]] == [0] * 4


def test_a_budget_still_notices_a_loss_that_turns(device):
    x = torch.ones(8, dtype=torch.float16, device=device, requires_grad=True)
    with freebench.watch(budget="0.001%") as run:
        for step in range(12):
            (x * (300 if step >= 5 else 1)).square().sum().backward()
            run.step()
    assert [each.kind for each in run.findings][:1] == ["overflow"]


def repeats(sim, x, calls):
    """What a repeat of `calls` calls costs in a step after the first."""
    with freebench.watch(perturb="no_change", stage="forward") as run:
        x.flatten()[:1].neg()
        run.step()
        with sim.counting() as counts:
            for _ in range(calls):
                x.neg()
            run.step()
    return counts


def test_measuring_needs_at_most_one_tensors_size(sim):
    x = torch.zeros(12 << 20, dtype=torch.bfloat16, device=sim.PLAIN)
    assert repeats(sim, x, 1)["peak"] <= (2 + 1) * x.nbytes  # with the two results


def test_the_fused_kernel_measures_a_result_in_one_launch(sim):
    x = torch.randn(40, 50).to(sim.WITH_FUSED_KERNEL).t()[1:]
    assert repeats(sim, x, 12)["launches"] - repeats(sim, x, 2)["launches"] == 10 * (2 + 1)  # with the two runs


def test_a_fused_kernel_that_is_wrong_gives_way_with_one_warning(sim):
    with (
        pytest.warns(freebench.FreebenchWarning, match="fused measuring kernel is not used") as warned,
        freebench.watch() as run,
    ):
        _kept = torch.arange(4000.0, device=sim.WITH_BROKEN_KERNEL).half().square()
    assert (len(warned), [each.kind for each in run.findings]) == (1, ["overflow"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["PLAIN", "WITHOUT_FLOAT64", "WITH_FUSED_KERNEL"])
@pytest.mark.parametrize("seed", range(4))
def test_every_path_measures_what_the_definition_gives(seed, kind, dtype, sim):
    chance = torch.Generator().manual_seed(seed)
    shape = torch.randint(1, 40, (3,), generator=chance).tolist()
    x = (torch.randn(shape, generator=chance) * 10.0 ** (-2 * seed)).to(dtype)
    wide = torch.float32 if dtype.itemsize == 2 or kind == "WITHOUT_FLOAT64" else torch.float64
    there = x.to(getattr(sim, kind))
    with freebench.watch() as run:
        torch.ones(3, device=there.device).neg()
        run.step()
        got = there[:, :: 1 + seed % 2].permute(2, 0, 1) * 0.3
    exact = (x[:, :: 1 + seed % 2].to(wide) * 0.3).double()
    stated = next(each for each in run._report()["apis"] if each["api"] == "aten.mul")
    off = got.cpu().permute(1, 2, 0).double() - exact
    assert stated["bias"] == pytest.approx(float((off * exact).sum() / exact.square().sum()), rel=1e-3, abs=1e-12)
    assert stated["overflow"] == pytest.approx(float(exact.abs().max()) / torch.finfo(dtype).max)
    assert stated["underflow"] == float(((exact != 0) & (exact.abs() < torch.finfo(dtype).tiny)).double().mean())
    assert run.accuracy[-1].output_error == pytest.approx(float(off.norm() / exact.norm()), rel=1e-4)


def test_moving_a_model_to_the_device_makes_no_twin(sim):
    model = torch.nn.Linear(512, 512)
    with freebench.watch() as run, sim.counting() as counts:
        model.to(sim.PLAIN)
    assert counts["peak"] < 1.01 * model.weight.nbytes
    assert run.coverage.skipped["transfer"] == 2


def test_the_twins_may_use_what_the_allocator_has_in_its_cache(sim):
    with sim.setting("capacity", sim.number("allocated").value + (200 << 20)):
        torch.empty(199 << 20, dtype=torch.uint8, device=sim.PLAIN)
        with freebench.watch() as run:
            torch.ones(1 << 20, device=sim.PLAIN).exp()
    assert (run.coverage.checked, run.coverage.failed) == (1, {})


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("dtype", "kinds"), [(torch.float32, []), (torch.bfloat16, ["absorption"])])
def test_a_foreach_call_that_does_not_fit_is_checked_on_the_host(dtype, kinds, fused, device):
    weights = [torch.randn(4096).add(4).to(device, dtype).requires_grad_() for _ in range(64)]
    optimizer = torch.optim.AdamW(weights, 1e-3, **{"fused" if fused else "foreach": True})
    with freebench.watch(twin_memory="1MB") as run:
        for _ in range(4):
            for each in weights:
                each.grad = torch.ones_like(each)
            optimizer.step()
    assert sorted({each.kind for each in run.findings}) == kinds
    assert (run.coverage.skipped.get("memory limit"), run.coverage.failed, run.coverage.twins_dropped) == (None, {}, 0)
