"""Brings threads and compiled code within a watch."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from freebench._core import _torch
from freebench._core.failures import unseen
from freebench._engine import native


@contextmanager
def threads_watched() -> Iterator[None]:
    """A profile function is the one thing that Python runs at the start of every thread. Ours then steps back."""
    previous = threading.getprofile()

    def begin(frame: FrameType, event: Any, argument: object) -> None:
        sys.setprofile(previous)
        native.watch_this_thread()
        if previous is not None:
            previous(frame, event, argument)

    if not native.watch_running_threads(threading.main_thread().ident or 0):
        unseen["threads from before the watch, under a profiler"] += threading.active_count() - 1
    threading.setprofile(begin)
    try:
        yield
    finally:
        if threading.getprofile() is begin:
            threading.setprofile(previous)


def has_compiled_functions() -> bool:
    """Whether torch.compile has wrapped any, even one that has not run yet."""
    backends = _torch.find("cached_backends")
    return "torch._dynamo" in sys.modules if backends is None else any(backends.values())


def let_higher_order_operators_pass() -> None:
    """torch.cond, flex_attention and their like are dispatched in Python, and fail on a key that they do not know."""
    parse, for_later_ones = map(
        _torch.find, ("_parse_dispatch_key", "_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS")
    )
    key, for_later_ones = parse and parse("DeferredInit"), [] if for_later_ones is None else for_later_ones
    if key is not None and key not in for_later_ones:
        for_later_ones.append(key)
        for operator in (_torch.find("_higher_order_ops") or {}).values():
            operator.fallthrough(key)
