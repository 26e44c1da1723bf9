"""Ways in which checking could harm a run on an accelerator. conftest.py looks at the counters of harm after each."""

import contextlib
import ctypes
import functools

import freebench
import models
import pytest
import torch
from helpers import LAYERS, assert_same_bits, overflowing, same_bits
from torch.nn import functional


@pytest.mark.parametrize("handler", ["check", "fix"])
@pytest.mark.parametrize("on_cpu", [False, True])
def test_fused_adam_gets_its_steps_and_scales_in_float32(on_cpu, handler, device):
    watch, where = functools.partial(freebench.watch, handler=handler), "cpu" if on_cpu else device
    run, state = models.train(models.resnet, "scaled float16", 4, watch, where, fused=True)
    assert (run.findings, run.coverage.failed) == ([], {})
    assert all(each.isfinite().all() for each in state.values())
    assert any(each["api"] == "aten._fused_adamw_" and each["checked"] for each in run._report()["apis"])


def test_fused_adam_gets_a_tensor_as_its_rate(device):
    weight = torch.ones(8, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    with freebench.watch(handler="fix") as run:
        torch.optim.Adam([weight], lr=torch.tensor(0.25, device=device), fused=True).step()
    assert weight.tolist() == pytest.approx([0.75] * 8)
    assert run.coverage.failed == {}


def test_without_its_reference_a_fused_attention_backward_is_not_run_wide(sim):
    script = (
        "import simulated, freebench, torch\n"
        "freebench.register_reference('aten::_scaled_dot_product_fused_attention_overrideable_backward', None)\n"
        "x = torch.randn(1, 2, 8, 8).to('sim', torch.bfloat16).requires_grad_()\n"
        "with freebench.watch(quiet=True) as run:\n"
        "    torch.nn.functional.scaled_dot_product_attention(x, x, x).sum().backward()\n"
        "print(simulated.number('misreads').value, run.coverage.skipped['no kernel'])"
    )
    from helpers import ROOT, python

    result = python("-c", f"import sys; sys.path.insert(0, {str(ROOT / 'tests/accelerator')!r})\n{script}")
    assert result.stdout == "0 1\n", result.stderr


@pytest.mark.parametrize("layer", LAYERS)
def test_no_second_run_leaves_the_domain_that_a_kernel_asserts(layer, device):
    thirds = torch.full((64, 3), 1 / 3, dtype=torch.bfloat16, device=device)  # their exact sum is above 1
    with freebench.watch(perturb=layer) as run:
        for chances in (thirds.requires_grad_().sum(1), torch.ones(64, device=device, requires_grad=True)):
            functional.binary_cross_entropy(chances, torch.ones_like(chances)).backward()
    assert run.coverage.failed == {}


@pytest.mark.parametrize("layer", [*LAYERS, "draws"])
def test_the_devices_generator_is_never_set(layer, sim):
    freebench.register_layer("draws", lambda x: x + 1e-6 * torch.rand_like(x))
    lstm, x = torch.nn.LSTM(4, 4, 2, dropout=0.5).to(sim.PLAIN), torch.randn(3, 2, 4).to(sim.PLAIN)
    with sim.counting() as counts, freebench.watch(perturb=layer) as run:
        functional.rrelu(functional.dropout(lstm(x)[0]), training=True).sum().backward()
    assert (counts["reseeds"], run.coverage.failed) == (0, {})


@pytest.mark.parametrize("options", [{}, {"perturb": "add_noise"}, {"handler": "record"}, {"budget": "5%"}])
@pytest.mark.usefixtures("_told_of_captures")
def test_nothing_of_ours_is_captured_into_a_graph(options, sim):
    def captured_launches(watch):
        model = torch.nn.Linear(8, 8).to(sim.PLAIN)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step():
            optimizer.zero_grad()
            model(torch.arange(8.0, device=sim.PLAIN) * torch.full((8,), 0.3, device=sim.PLAIN)).sum().backward()
            optimizer.step()

        with watch as run:
            step()
            model(torch.ones(8, device=sim.PLAIN)).sum().backward()
            with sim.setting("capturing", 1), sim.counting() as counts:
                step()
            step()
        return counts["launches"], run

    launches, run = captured_launches(freebench.watch(**options))
    assert launches == captured_launches(contextlib.nullcontext())[0]
    assert (run.findings, run.coverage.failed) == ([], {})


def side_stream_step(x, weight, side):
    main = torch.accelerator.current_stream()
    y = x @ weight
    side.wait_stream(main)
    with side:
        y.record_stream(side)
        z = y.half().exp()
        del y
        weight.mul_(0.5)
    return z, main


def test_work_on_a_side_stream_races_with_nothing(sim):
    x, weight, side = torch.randn(32, 32).to(sim.PLAIN), torch.randn(32, 32).to(sim.PLAIN) / 8, torch.Stream(sim.PLAIN)
    with freebench.watch() as run:
        for _ in range(3):
            _kept, main = side_stream_step(x, weight, side)
            run.step()
            main.wait_stream(side)
    assert (run.findings, run.coverage.failed) == ([], {})


def test_the_simulation_notices_a_race(sim):
    x = torch.ones(4, device=sim.PLAIN)
    with sim.setting("races", 0), torch.Stream(sim.PLAIN) as side:
        x.exp()
        side.synchronize()
        assert sim.number("races").value == 1


@pytest.mark.parametrize("layer", ["shadow", "no_change", "improve_precision"])
def test_a_copy_that_is_still_on_its_way_to_the_host_is_not_read(layer, device):
    x, into = torch.randn(64).to(device, torch.bfloat16), torch.zeros(64)
    with freebench.watch(perturb=layer) as run:
        copies = [x.exp().to("cpu", non_blocking=True), into.copy_(x.exp(), non_blocking=True)]
        torch.accelerator.synchronize()
        doubled = [2 * each for each in copies]
    assert same_bits(doubled[0], 2 * x.exp().cpu())
    assert (run.findings, run.coverage.skipped["asynchronous copy"]) == ([], 2)


messages = []


@torch.library.custom_op("subject::all_square", mutates_args=())
def all_square(x: torch.Tensor) -> torch.Tensor:
    messages.append("as if through NCCL itself")
    return x * x


@pytest.mark.parametrize("layer", ["shadow", "no_change"])
def test_in_a_job_a_custom_operator_runs_once(layer, device, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    messages.clear()
    with freebench.watch(perturb=layer) as run:
        all_square(torch.ones(4, device=device))
    assert (len(messages), run.coverage.skipped["may communicate"]) == (1, 1)


def test_its_reference_checks_it_all_the_same(device, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    messages.clear()
    freebench.register_reference(all_square, torch.square)
    with freebench.watch() as run:
        _kept = all_square(overflowing().to(device))
    freebench.register_reference(all_square, None)
    assert (len(messages), [each.kind for each in run.findings]) == (1, ["overflow"])


def swap_behind_the_dispatcher(tensor):
    """Leaves the sum of its words as it was."""
    words = (ctypes.c_int16 * tensor.numel()).from_address(tensor.data_ptr())
    words[:] = words[::-1]


@pytest.mark.parametrize("kind", ["PLAIN", "WITH_FUSED_KERNEL"])
@pytest.mark.parametrize("first", [0, 2])
def test_a_hidden_write_is_noticed_even_if_it_only_reorders(first, kind, sim):
    x = torch.randn(512).to(getattr(sim, kind), torch.float16)
    with freebench.watch() as run:
        for step in range(6):
            y = x.exp()
            if step >= first:
                swap_behind_the_dispatcher(y)
            _kept = y * x
            run.step()
    assert run.findings == []
    assert run.coverage.skipped.get("after a hidden write", 0) == (first > 0)


def test_fix_mode_substitutes_no_stale_twin(sim):
    def results(step=lambda: None):
        made = {}
        for index in range(3):
            y = torch.arange(512.0, device=sim.PLAIN).half() + 1
            swap_behind_the_dispatcher(y)
            made[index] = (y * 2).cpu()
            step()
        return made

    with freebench.watch(handler="fix") as run:
        got = results(run.step)
    assert_same_bits(got, results())


def test_writes_to_parts_of_a_storage_are_no_hidden_ones(device):
    with freebench.watch() as run:
        for _ in range(3):
            cache = torch.empty(7, 50_001, dtype=torch.bfloat16, device=device)
            for row in (5, 0, 3):
                cache[row, 1:] = torch.rand(50_000, device=device).exp()
                _kept = cache[5, 1:].log()
            run.step()
    assert (run.findings, run.coverage.skipped.get("after a hidden write")) == ([], None)
    assert all(each.output_error > 1e-4 for each in run.accuracy)  # a twin that was refreshed would have none
