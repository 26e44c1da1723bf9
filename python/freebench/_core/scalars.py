"""Sends the figures of each step to those who show them."""

import math
import os
import pathlib
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from .messages import warn

Sink = Callable[[int, Mapping[str, float]], None]
_sinks: list[Sink] = []


@contextmanager
def receiving(sink: Sink) -> Iterator[None]:
    """Within, it gets the figures of every watch and gradient monitor."""
    _sinks.append(sink)
    try:
        yield
    finally:
        _sinks.remove(sink)


def publish(step: int, scalars: Mapping[str, float]) -> None:
    for sink in _sinks:
        sink(step, scalars)


class TensorBoard:
    """Each rank but the first writes into a folder of its own, and so is a run of its own there.

    SummaryWriter would write from a thread, whose failure comes back in some later call, or blocks that for good.
    """

    def __init__(self, folder: str, rank: int | None) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.record_writer import RecordWriter
        except ImportError:
            raise ValueError(f"tensorboard: {folder!r} needs the package; run `pip install tensorboard`") from None
        self._folder, self._event = folder, Event
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}.{time.time_ns()}"
        file = pathlib.Path(folder, f"rank{rank}" if rank else "", name)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            self._stream = file.open("xb", buffering=0)
            self._records = RecordWriter(self._stream)
            self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        except OSError as error:
            raise ValueError(f"tensorboard: cannot write in {folder!r} ({error.strerror}); name another") from None

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        if self._stream.closed:
            return
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        try:
            self._records.write(
                self._event(wall_time=time.time(), step=step, summary={"value": values}).SerializeToString()
            )
        except OSError as error:
            self.close()
            warn(f"tensorboard: cannot write in {self._folder!r} ({error.strerror}). The program goes on")

    def close(self) -> None:
        with suppress(OSError):
            self._stream.close()


class Worst:
    """For a logger that writes only now and then: the worst of each figure since it last did."""

    def __init__(self) -> None:
        self._values: dict[str, float] = {}

    def add(self, _step: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            worse = min if name == "freebench/headroom" else max
            self._values[name] = value if math.isnan(value) else worse(self._values.get(name, value), value)

    def take(self) -> dict[str, float]:
        values, self._values = self._values, {}
        return values
