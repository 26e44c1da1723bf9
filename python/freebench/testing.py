"""An assertion for test suites."""

from collections.abc import Callable
from typing import Any

from ._watch.check import checked_run

__all__ = ["assert_stable"]


def assert_stable(function: Callable[..., object], *args: Any, **options: Any) -> None:
    """Fail, with the summary, if `freebench.check` finds anything or could check nothing."""
    __tracebackhide__ = True
    run = checked_run(function, args, options)
    if run.findings or run.coverage.checked == 0:
        name = getattr(function, "__qualname__", type(function).__name__)
        raise AssertionError(f"{name} is not shown to be numerically stable\n{run.summary()}")
