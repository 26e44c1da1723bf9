"""Process groups of freebench's own, each served by a thread. Nothing here blocks the program beyond a limit.

A thread only polls. One that waited within gloo could not be stopped, and might abort the process at its exit.
"""

import collections
import ctypes
import datetime
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from freebench._core import _torch
from freebench._engine import native

SECONDS = 60.0
"""How long a result may take after the program has its own."""
_SLOWEST_BYTES_PER_SECOND = 1e7
_MOST_WAITING = 1024
_made: collections.Counter[str] = collections.Counter()


class ChannelError(Exception):
    """The ranks are out of step, or one has gone."""


class Channel:
    """Works through its tasks in order. After the first that fails or is late, all fail at once."""

    def __init__(self, name: str, rank: int, ranks: int) -> None:
        _made[name] += 1
        self.rank, self.ranks = rank, ranks
        self._prefix = f"freebench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}/{_made[name]}"
        self._store = _torch.require("_get_default_store")()
        self._tasks: queue.SimpleQueue[tuple[Callable[[Channel], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._has_failed = False
        self._thread = threading.Thread(target=native.run_unseen, args=(self._serve,), name="freebench", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[["Channel"], Any], size: int = 0) -> Callable[[], Any]:
        """Returns what waits for the result, or raises ChannelError. `size` is in bytes."""
        result: Future[Any] = Future()
        self._has_failed |= self._tasks.qsize() > _MOST_WAITING
        if not self._has_failed:
            self._tasks.put((task, result))

        def wait() -> Any:
            try:
                return result.result(0 if self._has_failed else SECONDS + size / _SLOWEST_BYTES_PER_SECOND)
            except Exception as error:
                self._has_failed = True
                raise ChannelError(str(error) or "the other ranks did not answer in time") from error

        return wait

    def close(self) -> None:
        """Other ranks may still need what this one has sent."""
        self._tasks.put(None)
        self._thread.join(0 if self._has_failed else SECONDS)
        self._has_failed = True
        self._thread.join(SECONDS)

    def finish(self, work: Any) -> None:
        self._until(work.is_completed)
        work.wait()

    def all_gather(self, own: torch.Tensor) -> torch.Tensor:
        """With a row for each rank. gloo ends the process if their sizes differ."""
        rows = own.new_empty(self.ranks, own.numel())
        self.finish(self.group.allgather([list(rows)], [own]))
        return rows

    def _until(self, is_done: Callable[[], bool], longest_pause: float = 0.01) -> None:
        pause = 1e-4
        while not is_done():
            if self._has_failed:
                raise ChannelError("it was given up")
            time.sleep(pause := min(1.2 * pause, longest_pause))

    def _connect(self) -> None:
        """With a client of its own, since one serves one thread at a time."""
        store = dist.PrefixStore(self._prefix, self._store.clone())  # type: ignore[attr-defined]
        del self._store
        store.add("present", 1)
        self._until(lambda: store.add("present", 0) >= self.ranks, longest_pause=0.5)
        self.group: Any = dist.ProcessGroupGloo(store, self.rank, self.ranks, datetime.timedelta(hours=24))

    def _serve(self) -> None:
        failure: Exception | None = None
        while (entry := self._tasks.get()) is not None:
            task, result = entry
            try:
                if failure is None and not hasattr(self, "group"):
                    self._connect()
                result.set_result(task(self)) if failure is None else result.set_exception(failure)
            except Exception as error:
                result.set_exception(failure := error)
                if hasattr(self, "group"):  # its destructor would wait for the work that is left
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.group))
            del entry, task, result
