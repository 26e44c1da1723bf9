"""Which exceptions are the program's, even when they arise within freebench's work."""

import signal
import traceback
from types import TracebackType


def _code_of(handler: object) -> object:
    function = getattr(handler, "func", handler)  # a partial
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def is_interrupt(error: BaseException, trace: TracebackType | None) -> bool:
    """Ctrl-C, SystemExit and their like, and whatever one of the program's signal handlers raises."""
    if not isinstance(error, Exception):
        return True
    handlers = [_code_of(each) for each in map(signal.getsignal, signal.valid_signals()) if callable(each)]
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(trace))
