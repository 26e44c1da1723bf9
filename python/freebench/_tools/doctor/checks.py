"""The doctor's checks, and the text that it prints."""

import functools
import platform
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from freebench._capture.run import Run, watch
from freebench._core.scratch import scratch_folder
from freebench._engine import __version__, native

from .subjects import FAULTS, Fault, Training

_STEPS = 5
_PRECISIONS = {"float32": None, "bfloat16 autocast": torch.bfloat16, "float16 autocast, scaled": torch.float16}
Line = tuple[str, str]
"""A verdict, which is "ok", "FAIL", "skip" or nothing, and its text."""


def find_device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or torch.accelerator.current_accelerator(check_available=True)).device
    except Exception as error:  # each backend has its own
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"device: cannot use {name!r} ({reason}); name another, or its module with --import") from None


@contextmanager
def _watching(model: torch.nn.Module | None = None) -> Iterator[Run]:
    with scratch_folder() as out, watch(model, out=out, quiet=True) as run:
        yield run


def _timed_steps(training: Training, device: torch.device) -> list[float]:
    seconds = []
    for _ in range(_STEPS):
        start = time.perf_counter()
        training.step()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        seconds.append(time.perf_counter() - start)
    return seconds


def _healthy(device: torch.device, name: str) -> Iterator[Line]:
    def plain() -> tuple[list[float], list[bytes]]:
        training = Training(device, _PRECISIONS[name])
        return _timed_steps(training, device), list(training.bits())

    try:
        (_, first), (plain_seconds, second) = plain(), plain()
    except Exception as error:
        yield "skip", f"{name}: the device cannot train so, even unwatched ({error!r:.120})"
        return
    training = Training(device, _PRECISIONS[name])
    with _watching(training.model) as run:
        seconds = _timed_steps(training, device)
    if first != second:
        yield "skip", f"{name}: two unwatched runs differ already, so a watched one cannot be compared"
    elif list(training.bits()) == first:
        yield "ok", f"{name}: {_STEPS} watched steps are bit-identical"
    else:
        yield "FAIL", f"{name}: watching changed the run"
    if run.findings or run.coverage.failed or not run.accuracy:
        yield "FAIL", f"{name}: a healthy model is not quiet, or was not checked\n{run.summary()}"
    else:
        errors = [each.gradient_error for each in run.accuracy if each.gradient_error is not None]
        unchecked = run.coverage.skipped.get("no kernel", 0)
        yield (
            "ok",
            f"{name}: a healthy model is quiet; its gradients are {statistics.median(errors):.2g} from the wide run's"
            + f" ({unchecked} calls have no wide kernel)" * bool(unchecked),
        )
    usual = statistics.median(plain_seconds)
    later, start = statistics.median(seconds[1:]) / usual, seconds[0] / usual
    yield (
        "",
        f"{name}: a checked step takes {later:.1f} times a plain one of {1e3 * usual:.1f} ms, the first {start:.0f}",
    )


def _planted(device: torch.device, fault: Fault, has_float64: bool) -> Iterator[Line]:
    if fault.needs_float64 and not has_float64:
        yield "skip", f"a planted {fault.kind} in float32 cannot be seen without float64"
        return
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).to(device)
    for first in (0, 2):  # a device judges a later step in another way
        with _watching() as run:
            for step in range(first + 2):
                _kept = fault.program(x, step >= first)
                run.step()
        found = [(each.kind, each.api.rsplit(".", 2)[0], each.step) for each in run.findings]
        if found != [(fault.kind, fault.operator, first)]:
            yield "FAIL", f"a planted {fault.kind} in {fault.operator}, from step {first}, gave {found}"
            return
    yield "ok", f"a planted {fault.kind} is found, in the first step and in a later one"


def examine(device: torch.device) -> list[Line]:
    """Prints each result as it comes."""
    show = functools.partial(print, flush=True)
    describe = getattr(torch.get_device_module(device), "get_device_name", None)
    measuring = native.measuring_on(torch.empty(0, device=device))
    show(
        f"freebench {__version__}, torch {torch.__version__}, Python {platform.python_version()}, {platform.platform()}"
    )
    show(f"device: {device} ({describe(device) if describe else platform.machine()}); measuring by {measuring}")
    checks = [functools.partial(_healthy, device, name) for name in _PRECISIONS]
    checks += [functools.partial(_planted, device, each, "without float64" not in measuring) for each in FAULTS]
    results: list[Line] = []
    torch.use_deterministic_algorithms(True, warn_only=True)
    for check in checks:
        try:
            lines = list(check())
        except Exception as error:
            lines = [("FAIL", f"{check.args[1]!s:.60} raised {error!r}")]
        for verdict, text in lines:
            show(f"  {verdict:4}  {text}")
        results += lines
    failures = sum(verdict == "FAIL" for verdict, _ in results)
    skips = sum(verdict == "skip" for verdict, _ in results)
    well = f"Nothing failed, but {skips} could not be tried." if skips else "All is well."
    show(f"{failures} failed. Please put all of this output into a bug report." if failures else well)
    return results
