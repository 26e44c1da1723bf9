"""Ten times the layers or the steps: the time per call and freebench's own memory per site. Also an applied plan."""

import ctypes
import statistics
import tempfile

import freebench
import torch
from workloads import Workload, seconds


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("arena", "a", "b", "c", "mapped", "d", "e", "used", "f", "g")]


def allocated() -> int:
    function = ctypes.CDLL(None).mallinfo2
    function.restype = _MallocInfo
    info = function()
    return info.used + info.mapped


def measure(layers: int, steps: int) -> None:
    """The memory is what a run still holds after its last checked step, when the twins are gone."""
    workload = Workload("llama-64", sizes={"layers": layers})
    with tempfile.TemporaryDirectory() as out:
        with freebench.watch(workload.model, out=out, quiet=True):
            workload.step()  # what is made once for a process is not this run's
        before = allocated()
        with freebench.watch(workload.model, out=out, quiet=True, steps=range(steps)) as run:
            times = [seconds(workload.step) for _ in range(steps)]
            held = allocated() - before
    calls = run.coverage.checked / steps
    added = statistics.median(times[-10:]) / seconds(workload.step, 10)
    print(
        f"{layers:2} layers, {steps:3} steps: {1e6 * statistics.median(times[-10:]) / calls:5.1f} µs a call, "
        f"{added:.2f} times plain, {held / calls:5.0f} bytes a site"
    )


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
    for sizes in ((2, 70), (20, 70), (2, 700)):
        measure(*sizes)
    applied_plan()
