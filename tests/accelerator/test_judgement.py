"""False findings and blind spots that only an accelerator has."""

import itertools

import freebench
import pytest
import torch
from helpers import overflowing
from torch.nn import functional


def apis(run):
    return {each["api"]: each for each in run._report()["apis"]}


@pytest.mark.usefixtures("_tf32")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("product", [torch.matmul, functional.conv2d])
def test_a_products_stated_error_is_its_distance_from_float64(product, dtype, device):
    a, b = torch.randn(2, 8, 8, 16, 16).to(dtype)
    with freebench.watch() as run:
        got = product(a.to(device).mul(1 / 3), b.to(device))
    exact = product(a.double() / 3, b.double())
    assert run.accuracy[0].output_error == pytest.approx(float((got.cpu() - exact).norm() / exact.norm()), rel=0.01)
    assert run.findings == []


@pytest.mark.usefixtures("_tf32")
def test_tf32_is_blamed_where_its_rounding_matters(device):
    x = (torch.randn(256, 16) + 100).to(device)
    with freebench.watch() as run:
        _kept = x @ x.T - (x * x).sum(1)
    assert [each.kind for each in run.findings] == ["cancellation"]
    assert apis(run)["aten.matmul"]["dtype"] == "tfloat32"


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("on_cpu", [False, True])
def test_a_scalers_overflow_in_a_later_step_is_a_note(on_cpu, fused, device):
    where = torch.device("cpu" if on_cpu else device)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4)).to(where)
    optimizer, scales = torch.optim.AdamW(model.parameters(), fused=fused), []
    scaler = torch.amp.GradScaler(where.type, init_scale=2.0**12, growth_factor=16, growth_interval=1)
    with freebench.watch(model) as run:
        for _ in range(9):
            optimizer.zero_grad()
            with torch.autocast(where.type, torch.float16):
                loss = functional.cross_entropy(model(torch.randn(8, 16).to(where)), torch.randint(4, (8,)).to(where))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
    assert scales != sorted(scales)
    assert (run.findings, run.coverage.failed) == ([], {})
    assert any("loss scaler" in each.advice for each in run.notes)


@pytest.mark.parametrize("layer", ["shadow", "improve_precision"])
@pytest.mark.parametrize("on_cpu", [False, True])
def test_rms_norm_keeps_its_default_epsilon(on_cpu, layer, device):
    x = (1e-4 * torch.randn(8, 64)).to("cpu" if on_cpu else device)
    freebench.register_reference("aten::rms_norm", torch.rms_norm)  # so that it is one kernel, as on CUDA
    with freebench.watch(perturb=layer) as run:
        _kept = torch.rms_norm(x, [64]), torch.rms_norm(x.bfloat16(), [64])
    freebench.register_reference("aten::rms_norm", None)
    assert (run.findings, run.coverage.failed) == ([], {})


def nearly_cancelling(terms, sums):
    return torch.cat([torch.full((1, sums), 200.0), torch.full((1, sums), -200.0), torch.rand(terms - 2, sums)])


@pytest.mark.parametrize("layer", ["shadow", "no_change"])
@pytest.mark.parametrize(("terms", "kinds"), [(torch.rand, set()), (nearly_cancelling, {"nondeterministic"})])
def test_atomic_additions_are_reported_only_beyond_the_tolerance(terms, kinds, layer, sim):
    values, index = terms(16, 64).flatten().to(sim.PLAIN, torch.bfloat16), torch.arange(64).repeat(16).to(sim.PLAIN)
    with sim.setting("unordered", 1), freebench.watch(perturb=layer) as run:
        _kept = values.new_zeros(64).index_add(0, index, values)
    assert {each.kind for each in run.findings} - {"absorption"} == kinds


def test_each_call_runs_one_step_wider_than_its_own_dtype(device):
    seen = []

    @torch.library.custom_op("subject::spy", mutates_args=())
    def spy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    freebench.register_reference(spy, lambda x: seen.append(x.dtype) or x)
    with freebench.watch():
        half = torch.ones(4, dtype=torch.float16, device=device).exp()
        spy(half), spy(half.float()), spy(half.float().bfloat16()), spy(half.cpu())
    assert [each for each, _ in itertools.groupby(seen)] == [torch.float32, torch.float64, torch.float32]


def test_a_device_without_float64_still_checks_16_bits(sim):
    x, huge = overflowing().to(sim.WITHOUT_FLOAT64), torch.full((600,), 1e30).to(sim.WITHOUT_FLOAT64, torch.bfloat16)
    with freebench.watch() as run:
        _kept = x.square(), huge * 3
    assert [(each.kind, each.api) for each in run.findings] == [("overflow", "aten.square.0.forward")]
    assert 0 < apis(run)["aten.mul"]["worst_error"] < 2**-8


def test_a_backends_own_kernel_for_a_composite_is_checked(sim):
    library = torch.library.Library("vendor", "DEF")
    library.define("energy(Tensor x) -> Tensor")
    library.impl("energy", lambda x: x.float().square(), "CompositeImplicitAutograd")
    library.impl("energy", lambda x: x.square().float(), "PrivateUse1")
    with freebench.watch() as run:
        _kept = torch.ops.vendor.energy(overflowing()), torch.ops.vendor.energy(overflowing().to(sim.PLAIN))
    assert [each.api for each in run.findings] == ["vendor.energy.1.forward"]


def test_running_out_of_memory_is_not_taken_for_a_missing_kernel(sim):
    @torch.library.custom_op("subject::outer", mutates_args=())
    def outer(x: torch.Tensor) -> torch.Tensor:
        return (x[:, None] * x).sum(0)

    x = torch.ones(1024, device=sim.PLAIN)
    room = sim.setting("capacity", sim.number("allocated").value + (7 << 20))
    with (
        room,
        pytest.warns(freebench.FreebenchWarning, match="out of memory"),
        freebench.watch(twin_memory="1GB") as run,
    ):
        assert outer(x).shape == (1024,)
    assert ("no kernel" in run.coverage.skipped, sum(run.coverage.failed.values())) == (False, 1)
