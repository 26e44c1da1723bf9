"""What ten times the layers, steps, table rows, parameters or backward passes cost, and what an applied plan costs."""

import ctypes
import gc
import statistics
import tempfile
from collections.abc import Callable
from functools import partial

import freebench
import torch
from workloads import Workload, seconds

TIMED_STEPS = 30


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("arena", "a", "b", "c", "mapped", "d", "e", "used", "f", "g")]


def allocated() -> int:
    gc.collect()
    function = ctypes.CDLL(None).mallinfo2
    function.restype = _MallocInfo
    info = function()
    return info.used + info.mapped


def measure(layers: int, steps: int) -> None:
    """The time is that of the last steps. The memory is what a run holds after them, when the twins are gone."""
    workload = Workload("llama-64", sizes={"layers": layers})
    wide = Workload("llama-64", "float64", {"layers": layers})
    wide.step()
    with tempfile.TemporaryDirectory() as out:
        with freebench.watch(workload.model, out=out, quiet=True):
            workload.step()  # what is made once for a process is not this run's
        before = allocated()
        with freebench.watch(workload.model, out=out, quiet=True, steps=range(steps)) as run:
            run._step_hooks.close()  # the plain steps must end none of the run's
            ratios = []
            for step in range(steps):
                watched = seconds(lambda: (workload.step(), run.step()))
                if step >= steps - TIMED_STEPS:
                    with run._paused():
                        ratios.append(watched / (seconds(workload.step) + seconds(wide.step)))
            held = allocated() - before
    calls = run.coverage.checked / steps
    print(
        f"{layers:2} layers, {steps:3} steps: {statistics.median(ratios):.2f} of plain + float64, "
        f"{held / calls:4.0f} bytes for each of a step's {calls:.0f} calls"
    )


def lookups(rows: int) -> Callable[[], object]:
    table, index, values = torch.randn(rows, 64), torch.arange(8) * 401, torch.randn(8, 64)
    grid = index[:, None].expand(8, 64)
    return lambda: (
        table.gather(0, grid),
        torch.embedding(table, index),
        table.index_copy_(0, index, values),
        table[index],
    )


def cache(length: int) -> Callable[[], object]:
    keys, key = torch.zeros(2, 4, length, 64), torch.randn(2, 4, 64)
    return lambda: keys[:, :, 7].copy_(key * 2)


def parameters(count: int, dtype: torch.dtype = torch.float32, **options: bool) -> Callable[[], object]:
    weights = [torch.ones(64, dtype=dtype, requires_grad=True) for _ in range(count)]
    optimizer = torch.optim.AdamW(weights, **options)
    return lambda: (torch.stack(weights).square().sum().backward(), optimizer.step(), optimizer.zero_grad())


def backward_passes(count: int) -> Callable[[], object]:
    weight = torch.ones(2, requires_grad=True)
    return lambda: [(weight.detach() * 2, (weight * 2).sum().backward()) for _ in range(count)]


def growth(name: str, make: Callable[[int], Callable[[], object]], size: int, **options: object) -> None:
    times = []
    for work in (make(size), make(10 * size)):
        with tempfile.TemporaryDirectory() as out, freebench.watch(out=out, quiet=True, **options) as run:
            times.append(statistics.median(seconds(lambda work=work: (work(), run.step())) for _ in range(9)))
    print(f"{name}: {10 * size} take {times[1] / times[0]:.1f} times as long as {size}")


def applied_plan() -> None:
    """One RMSNorm of a 12-layer Llama kept wide by casts."""
    plan = freebench.Plan((freebench.PlannedModule("model.layers.7.input_layernorm", "float64"),))
    workload = Workload("llama-64", sizes={"layers": 12})
    ratios = []
    for _ in range(21):
        plain = seconds(workload.step, 3)
        undo = freebench.apply(workload.model, plan)
        ratios.append(seconds(workload.step, 3) / plain)
        undo()
    print(f"12 layers, one module applied: {statistics.median(ratios):.2f} times plain")


if __name__ == "__main__":
    torch.set_num_threads(1)
    growth("rows of a table", lookups, 40_000)
    growth("rows of a table, add_noise", lookups, 40_000, perturb="add_noise")
    growth("positions of a cache", cache, 4_000)
    growth("parameters", parameters, 300)
    growth("parameters, foreach", partial(parameters, foreach=True), 300)
    growth("parameters, bfloat16", partial(parameters, dtype=torch.bfloat16), 300)
    growth("backward passes", backward_passes, 500)
    for sizes in ((2, 70), (20, 70), (2, 700)):
        measure(*sizes)
    applied_plan()
