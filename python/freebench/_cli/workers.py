"""Lets a child of multiprocessing end its report, although it runs no exit handler and may be terminated."""

import multiprocessing.connection
import multiprocessing.reduction
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from freebench._core.patches import patched

_for_good = ExitStack()


def end_with_worker(end: Callable[[], None]) -> None:
    """A Pool terminates its workers when it is left. One that has delivered its last result ends its report first.

    During a task SIGTERM stays as it was, since a handler would have to wait for the running kernel.
    """
    process = os.getpid()

    def change_handler(old: Any, new: Any) -> None:
        is_own = os.getpid() == process and threading.current_thread() is threading.main_thread()
        if is_own and signal.getsignal(signal.SIGTERM) == old:
            signal.signal(signal.SIGTERM, new)

    def finish() -> None:
        change_handler(terminate, signal.SIG_IGN)
        end()

    def terminate(*_: object) -> None:
        try:
            finish()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(process, signal.SIGTERM)

    def deliver(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        change_handler(signal.SIG_DFL, terminate)
        original(*args, **kwargs)

    def take_task(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (task := original(*args, **kwargs)) is not None:
            change_handler(terminate, signal.SIG_DFL)
        return task

    multiprocessing.util.Finalize(None, finish, exitpriority=-1000)
    if multiprocessing.current_process().daemon:  # the worker has bound its queues' own methods by now
        _for_good.enter_context(patched(multiprocessing.connection.Connection, "send_bytes", deliver))
        _for_good.enter_context(patched(multiprocessing.reduction.ForkingPickler, "loads", take_task))
