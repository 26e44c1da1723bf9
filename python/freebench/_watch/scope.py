"""Brings threads and compiled code within a watch, and counts what stays outside it."""

import multiprocessing.process
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from .._engine import native


@contextmanager
def new_threads_watched() -> Iterator[None]:
    """A profile function is the one thing that Python runs at the start of every thread. Ours then steps back."""
    previous = threading.getprofile()

    def begin(frame: FrameType, event: Any, argument: object) -> None:
        sys.setprofile(previous)
        native.watch_this_thread()
        if previous is not None:
            previous(frame, event, argument)

    threading.setprofile(begin)
    try:
        yield
    finally:
        if threading.getprofile() is begin:
            threading.setprofile(previous)


def processes_made() -> int:
    """By multiprocessing, and so by DataLoaders. Its counter is read without being advanced."""
    number = re.search(r"\d+", repr(getattr(multiprocessing.process, "_process_counter", "")))
    return int(number[0]) if number else 0


def has_compiled_functions() -> bool:
    """Whether torch.compile has wrapped any, even one that has not run yet."""
    return any(getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {}).values())


def let_higher_order_operators_pass() -> None:
    """torch.cond, flex_attention and their like are dispatched in Python, and fail on a key that they do not know."""
    key = torch._C._parse_dispatch_key("DeferredInit")
    if key is not None and key not in torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS:
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)  # for those that are defined later
        for operator in torch._ops._higher_order_ops.values():
            operator.fallthrough(key)
