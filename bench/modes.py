"""What the benchmarks ask of freebench, and the same of msprobe."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from workloads import Workload


@dataclass(frozen=True)
class Mode:
    name: str
    work: str
    """The method of Workload that is timed."""
    options: dict[str, Any]
    msprobe: dict[str, Any] | None = None
    """Its config, without the dump_path."""


def _free_benchmark(layer: str, stage: str) -> dict[str, Any]:
    section = {"pert_mode": layer, "fuzz_stage": stage, "fuzz_device": "npu", "handler_type": "check"}
    if stage == "backward":  # it demands a list
        section["list"] = ["Functional", "Tensor", "Torch"]
    return {"task": "free_benchmark", "level": "L1", "free_benchmark": section}


def _forward(layer: str, with_msprobe: bool = False) -> Mode:
    config = _free_benchmark(layer, "forward") if with_msprobe else None
    return Mode(layer, "forward", {"perturb": layer, "stage": "forward"}, config)


_STATISTICS = {"task": "statistics", "level": "L1", "statistics": {"summary_mode": "statistics"}}
MODES = {
    mode.name: mode
    for mode in (
        Mode("step-left-out", "step", {"steps": 0}),
        Mode("no-operator", "step", {"ops": "none_such"}),
        Mode("no-module", "step", {"modules": "none_such"}),
        _forward("no_change", with_msprobe=True),
        _forward("add_noise", with_msprobe=True),
        *map(_forward, ("bit_noise", "change_value", "improve_precision", "to_cpu")),
        Mode("vjp", "step", {"perturb": "no_change", "stage": "backward"}, _free_benchmark("no_change", "backward")),
        Mode("shadow", "step", {}),
        Mode("explain", "step", {"explain": True}),
        Mode("catch_nan", "step", {"catch_nan": True}, {"task": "overflow_check", "level": "L1", "overflow_check": {}}),
        Mode("statistics", "step", {"handler": "record"}, _STATISTICS),
    )
}


@contextmanager
def watching(workload: Workload, mode: Mode) -> Iterator[Any]:
    import freebench  # msprobe's process needs the modes, but not freebench

    with (
        tempfile.TemporaryDirectory() as out,
        freebench.watch(workload.model, out=out, quiet=True, **mode.options) as run,
    ):
        yield run
