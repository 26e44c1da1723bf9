"""Counts what freebench could not check, so that its own failures do not reach the program."""

import collections
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from .interrupts import is_interrupt
from .messages import warn

unseen: collections.Counter[str] = collections.Counter()
"""What could not be shown to the engine, by its reason, in this process so far."""


@contextmanager
def counting_failure(what: str) -> Iterator[None]:
    """The program goes on if the block fails."""
    try:
        yield
    except Exception as error:
        if is_interrupt(error, sys.exc_info()[2]):
            raise
        reason = f"{what} that freebench failed on"
        unseen[reason] += 1
        if unseen[reason] == 1:
            warn(f"could not check one of the {what} ({traceback.format_exception_only(error)[0].strip()[:300]})")
