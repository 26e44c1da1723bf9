"""Assertions for test suites."""

from collections.abc import Callable
from typing import Any

from ._core.scratch import scratch_folder
from ._tools.agreement.agreement import Agreement, isolated, same
from ._tools.check import checked_run
from ._tools.fuzz import fuzz

__all__ = ["assert_isolated", "assert_robust", "assert_same", "assert_stable"]

_REACH_OF_KERNELS = 256


def assert_stable(function: Callable[..., object], *args: Any, **options: Any) -> None:
    """Fail, with the summary, if `freebench.check` finds anything, checks nothing, or misses a part."""
    __tracebackhide__ = True
    run = checked_run(function, args, options)
    if run.findings or run.coverage.checked == 0 or run._report()["missed"]:
        name = getattr(function, "__qualname__", type(function).__name__)
        raise AssertionError(f"{name} is not shown to be numerically stable\n{run.summary()}")


def assert_robust(
    fn: Callable[..., object], *inputs: Any, reference: Callable[..., object] | None = None, **options: Any
) -> None:
    """Fail, with the summary, if `freebench.fuzz` finds anything with `kernel=True`, or a part was missed.

    A kernel has to take what any caller gives it. So where a reference tells what is right, `reach` is 256 by default.
    """
    __tracebackhide__ = True
    defaults = {"quiet": True, "kernel": True} | ({"reach": _REACH_OF_KERNELS} if reference else {})
    with scratch_folder() as out:
        result = fuzz(fn, *inputs, reference=reference, **{"out": out, **defaults, **options})
    if result.findings or result.missed:
        name = getattr(fn, "__qualname__", type(fn).__name__)
        raise AssertionError(f"{name} is not shown to be robust\n{result.summary(with_files='out' in options)}")


def _agreement(judge: Callable[..., Agreement], *args: Any, **options: Any) -> Agreement:
    with scratch_folder() as out:
        return judge(*args, **{"out": out, "quiet": True, **options})


def assert_same(
    first: Callable[[], object], second: Callable[[], object], *, bitwise: bool = False, **options: Any
) -> None:
    """Fail, with the summary, if `freebench.same` says "different"; with `bitwise`, unless it says "identical"."""
    __tracebackhide__ = True
    result = _agreement(same, first, second, **options)
    if not result.holds or (bitwise and result.verdict != "identical"):
        raise AssertionError(f"the two computations do not agree\n{result.summary()}")


def assert_isolated(fn: Callable[[Any, Any], object], x: object, others: object, **options: Any) -> None:
    """Fail, with the summary, if `freebench.isolated` finds a leak."""
    __tracebackhide__ = True
    result = _agreement(isolated, fn, x, others, **options)
    if not result.holds:
        raise AssertionError(f"the result depends on the others\n{result.summary()}")
