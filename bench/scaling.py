"""Ten times the layers or the steps: the time per call and freebench's own memory per site. Also an applied plan."""

import ctypes
import gc
import statistics
import tempfile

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
            run._hook.remove()  # the plain steps must end none of the run's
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
