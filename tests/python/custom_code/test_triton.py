"""Triton kernels: run again on twins, widened, repeated, and left alone where they communicate."""

import re
from pathlib import Path

import freebench
import pytest
import torch
from helpers import LAYERS, line_of, python, same_bits

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
import triton_kernels as kernels  # noqa: E402
from triton_kernels import DEVICE  # noqa: E402


def rows(scale=1.0, dtype=torch.float16):
    return (scale * torch.randn(4, 64, generator=torch.Generator().manual_seed(0))).to(DEVICE, dtype)


def exact_norm(x):
    return x.double() * x.double().square().mean(-1, keepdim=True).rsqrt()


def checked(run):
    return {each["api"]: each["checked"] for each in run._report()["apis"] if each["api"].startswith("triton.")}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_sound_kernel_is_checked_and_unchanged(layer):
    x = rows(200)
    with freebench.watch(perturb=layer, ops="triton.*") as run:
        y = kernels.norm(x)
    assert same_bits(y, kernels.norm(x))
    assert (checked(run), run.coverage.failed) == ({"triton.norm_kernel": 1}, {})
    assert run.findings == [] or layer == "change_value"


def test_the_stated_error_is_the_true_one():
    x = rows()
    with freebench.watch() as run:
        y = kernels.norm(x)
    true = (y - exact_norm(x)).norm() / exact_norm(x).norm()
    assert run.accuracy[0].output_error == pytest.approx(float(true), rel=0.01)


def test_a_fault_is_named_at_its_line_within_a_helper_and_its_script_shows_it():
    x = rows(200)
    with freebench.watch() as run:
        _kept = kernels.norm(x, tl.float16)
    (finding,) = run.findings
    assert (Path(finding.file).name, finding.line) == ("triton_kernels.py", line_of(kernels.mean_square.fn))
    assert (finding.api, finding.kind) == ("triton.norm_kernel.0.forward", "overflow")
    assert [function for _, _, function in finding.stack][-3:] == ["norm", "norm_kernel", "mean_square"]
    assert float(python(Path("freebench-out", finding.reproducer)).stdout.split()[-1]) > 0.5


@pytest.mark.parametrize(("scale", "kinds"), [(1, []), (300, ["overflow"]), (1e-4, ["underflow"])])
def test_a_store_into_too_narrow_a_tensor_is_named(scale, kinds):
    x = rows(scale)
    y, z = torch.empty_like(x), torch.empty_like(x)
    with freebench.watch() as run:
        kernels.square_kernel[(1,)](x, y, z, x.numel())
    line = line_of(kernels.square_kernel.fn)
    assert [(each.kind, each.line) for each in run.findings] == [(kind, line) for kind in kinds]


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 0), (torch.float16, 1)])
def test_a_cast_to_the_dtype_of_another_value_is_named(dtype, count):
    x = rows(dtype=dtype)
    y = torch.empty_like(x)
    with freebench.watch() as run:
        kernels.wave_kernel[(1,)](x, y, x.numel())
    assert [each.line for each in run.findings] == [line_of(kernels.wave_kernel.fn)] * count


def test_a_dtype_that_the_source_spells_is_widened():
    x, y = torch.ones(8192, dtype=torch.float16, device=DEVICE), torch.zeros(2, device=DEVICE)
    with freebench.watch() as run:
        kernels.sum_kernel[(1,)](x, y, len(x))
    assert [(each.kind, each.line) for each in run.findings] == [("absorption", line_of(kernels.sum_kernel.fn))]


@pytest.mark.parametrize(
    ("make", "kind"),
    [(lambda x: 1000 + x, "cancellation"), (lambda x: x.abs() * 0, "nan")],
)
def test_the_line_that_cancels_or_makes_a_nan_is_named(make, kind):
    x = rows(dtype=torch.float32)
    with freebench.watch() as run:
        kernels.standardise_kernel[(4,)](y := make(x), 64)
    assert [(each.kind, each.line) for each in run.findings] == [(kind, line_of(kernels.standardise_kernel.fn, kind))]
    assert y.shape == x.shape


def test_a_total_in_a_narrow_tensor_is_blamed_at_its_atomic_addition():
    x, y = torch.ones(300, 2, dtype=torch.float16, device=DEVICE) / 4, torch.full([2], 1e3, device=DEVICE).half()
    with freebench.watch() as run:
        kernels.add_into_kernel[(len(x),)](x, y, 2)
    line = line_of(kernels.add_into_kernel.fn, "sum")
    assert [(each.kind, each.line) for each in run.findings] == [("absorption", line)]


def test_fix_mode_mends_a_kernel():
    x = rows(200)
    with freebench.watch(handler="fix"):
        y = kernels.norm(x, tl.float16)
    torch.testing.assert_close(y, exact_norm(x).half())


@pytest.mark.parametrize(("make", "kinds"), [(torch.zeros, []), (torch.empty, ["nondeterministic"])])
def test_a_repeat_shows_a_read_of_uninitialised_memory(make, kinds):
    x = rows(dtype=torch.float32)
    with freebench.watch() as run:
        y = make(64, device=DEVICE)
        kernels.add_into_kernel[(4,)](x, y, 64)
    assert [each.kind for each in run.findings] == kinds


def test_what_a_kernel_leaves_unwritten_is_no_fault():
    x = rows(dtype=torch.float32)[0]
    with freebench.watch() as run:
        torch.use_deterministic_algorithms(True)  # so that empty() gives NaNs
        y = torch.empty(64, device=DEVICE)
        torch.use_deterministic_algorithms(False)
        kernels.first_half_kernel[(1,)](x, y, 64)
        y[:32].sum().item()
    assert (run.findings, checked(run)) == ([], {"triton.first_half_kernel": 1})


def test_a_kernel_that_communicates_runs_once():
    flag = torch.zeros(1, device=DEVICE)
    with freebench.watch() as run:
        kernels.signal_kernel[(1,)](torch.ones(1, device=DEVICE), flag)
    assert (flag.item(), run.coverage.skipped["side effects"], checked(run)) == (1, 1, {})


def test_tensor_cores_rounding_and_a_kernels_own_draws_are_ordinary():
    a, b, c = torch.randn(3, 16, 16, device=DEVICE).unbind()
    with freebench.watch() as run:
        kernels.product_kernel[(1,)](a, b, c := c.clone(), 16)
        kernels.dropout_kernel[(1,)](a, d := torch.empty_like(a), 7, 256)
        (c + d).tolist()
    assert (run.findings, checked(run)) == ([], {"triton.product_kernel": 1, "triton.dropout_kernel": 1})


def test_an_autotuned_kernel_is_checked_once_and_not_while_it_is_timed():
    configs = [triton.Config({"BLOCK": size}) for size in (16, 64)]
    tuned = triton.autotune(configs, [], restore_value=["x_ptr"], do_bench=lambda call, **_: (call(), [1] * 3)[1])
    x = rows()
    with freebench.watch() as run:
        tuned(kernels.scale_kernel)[lambda given: (256 // given["BLOCK"],)](x, 256)
    torch.testing.assert_close(x, rows() * 0.3)
    assert (run.findings, checked(run)) == ([], {"triton.scale_kernel": 1})


@pytest.mark.parametrize("define", [torch.library.triton_op, torch.library.custom_op])
def test_a_kernel_within_an_operator_is_checked_by_itself(define):
    calls = []

    @define(f"triton_tests::{define.__name__}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.dtype)
        return kernels.norm(x, tl.float16)

    x = rows(200)
    with freebench.watch() as run:
        _kept = operator(x)
    assert [each.line for each in run.findings] == [line_of(kernels.mean_square.fn)]
    assert calls == [torch.float16]


def test_assert_stable_needs_no_reference():
    freebench.testing.assert_stable(kernels.norm, rows(200))
    with pytest.raises(AssertionError, match=r"kernels\.py"):
        freebench.testing.assert_stable(kernels.norm, rows(200), tl.float16)


FOR_SM_90 = """
import triton_kernels as kernels, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from freebench._capture.triton.kernel_source import function_of
from freebench._capture.triton.kernel_widening import Change, widened_kernel

def ptx(kernel, pointer, **constants):
    signature = {name: "constexpr" if name in constants else pointer for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]

print(ptx(widened_kernel(function_of(kernels.sum_kernel), 64), "*fp64", N=64), "NEXT")
print(ptx(widened_kernel(function_of(kernels.norm_kernel), 64), "*fp64", N=64, DTYPE=tl.float64), "NEXT")
print(ptx(widened_kernel(function_of(kernels.product_kernel), 32), "*fp32", N=16), "NEXT")
print(ptx(widened_kernel(function_of(kernels.norm_kernel), 32, Change(4, 4, 112)), "*fp16", N=64, DTYPE=tl.float16))
print(ptx(widened_kernel(function_of(kernels.sum_kernel), 32, Change(None, 1, 0, 0.1, 1)), "*fp32", N=64))
"""


def test_widened_kernels_compile_for_sm_90(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"))
    result = python("-c", FOR_SM_90)
    assert result.returncode == 0, result.stderr
    arithmetic = [set(re.findall(r"(?:add|mul|fma)[.\w]*\.(t?f\d\d)", each)) for each in result.stdout.split("NEXT")]
    assert arithmetic == [{"f64"}, {"f64"}, {"f32"}, {"f32"}]


@pytest.mark.parametrize(("name", "count"), [("assembly_kernel", None), ("shadowing_kernel", 1)])
def test_assembly_is_not_widened_and_a_local_name_is_no_function(name, count):
    with freebench.watch() as run:
        getattr(kernels, name)[(1,)](rows()[0].clone(), 64)
    assert (checked(run).get(f"triton.{name}") or None, run.coverage.failed) == (count, {})
    assert run.coverage.skipped.get("no kernel") == (None if count else 1)


def test_a_wide_kernel_that_lacks_shared_memory_runs_with_one_stage(monkeypatch):
    run_kernel = type(kernels.norm_kernel).run

    def with_little_memory(self, *args, **kwargs):
        if self is not kernels.norm_kernel and kwargs.get("num_stages") != 1:
            raise triton.OutOfResources(229_888, 166_912, "shared memory")
        return run_kernel(self, *args, **kwargs)

    monkeypatch.setattr(type(kernels.norm_kernel), "run", with_little_memory)
    with freebench.watch() as run:
        kernels.norm(rows())
    assert checked(run) == {"triton.norm_kernel": 1}


def test_in_a_job_the_search_for_the_line_keeps_to_its_time(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr("freebench._core.opaque.Deadline.SECONDS_IN_JOB", 0)
    with freebench.watch() as run:
        _kept = kernels.norm(rows(200), tl.float16)
    (finding,) = run.findings
    assert "no time to look for the line" in finding.evidence
