"""Assertions for test suites."""

from collections.abc import Callable
from typing import Any

from ._core.scratch import scratch_folder
from ._tools.agreement.agreement import Agreement, isolated, same
from ._tools.check import checked_run

__all__ = ["assert_isolated", "assert_same", "assert_stable"]


def assert_stable(function: Callable[..., object], *args: Any, **options: Any) -> None:
    """Fail, with the summary, if `freebench.check` finds anything, checks nothing, or misses a part."""
    __tracebackhide__ = True
    run = checked_run(function, args, options)
    if run.findings or run.coverage.checked == 0 or run._report()["missed"]:
        name = getattr(function, "__qualname__", type(function).__name__)
        raise AssertionError(f"{name} is not shown to be numerically stable\n{run.summary()}")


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
