"""Keeps a watch from using up, or tripping, the limits that a program sets on compiling again.

The engine's hook is among torch.compile's guards. So a function is compiled once with it and once without, and each
of the two sets of versions is held to the limits by itself.
"""

import sys
import threading
import types
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from freebench._core import _torch
from freebench._core.failures import counting_failure
from freebench._engine import native

_MARK = "_is_compiled_under_freebench"
_for_good = ExitStack()
_last = threading.local()


def _count_own_versions(original: Callable[..., Any], frame: object, given: Any, *args: Any) -> Any:
    """Older releases of torch give the versions as a linked list."""
    is_linked = not isinstance(given, list)
    entries = [] if is_linked else given
    while is_linked and given:
        entries.append(given)
        given = given.next
    own = entries
    with counting_failure("compiled functions"):
        own = [each for each in entries if getattr(each.guard_manager, _MARK, False) == native.is_hooked()]
    _last.has_others = len(own) < len(entries)
    first = None
    for each in own if is_linked else ():
        first = types.SimpleNamespace(guard_manager=each.guard_manager, next=first)
    return original(frame, first if is_linked else own, *args)


def count_versions_apart() -> None:
    """From now on, since the versions outlast the watch."""
    if (count := _torch.find("compute_cache_size")) is not None and not hasattr(count, _MARK):
        _for_good.enter_context(_torch.patch("compute_cache_size", _count_own_versions))
        setattr(_torch.find("compute_cache_size"), _MARK, True)


def compile_unseen(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The compiler's own calls are not the program's."""
    with ExitStack() as stack:
        if getattr(_last, "has_others", False) and _torch.find("error_on_recompile"):
            stack.enter_context(sys.modules["torch._dynamo.config"].patch(error_on_recompile=False))
        compiled = native.run_ignored(lambda: original(*args, **kwargs))
    with counting_failure("compiled functions"):
        if compiled.guarded_code is not None:
            setattr(compiled.guarded_code.guard_manager, _MARK, native.is_hooked())
    return compiled


def allow_compiling(original: Callable[[Any], Any], callback: Any) -> Any:
    """For a watch that begins after a warm-up, whose versions do not fit it."""
    refuses = _torch.find("_stance.stance") in ("fail_on_recompile", "eager_on_recompile")
    return callback if refuses and native.is_hooked() else original(callback)
