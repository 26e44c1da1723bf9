"""Sends the figures of each step to those who show them."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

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
    """Each rank but the first writes into a folder of its own, and so is a run of its own there."""

    def __init__(self, folder: str, rank: int | None) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise ValueError(f"tensorboard: {folder!r} needs the package; run `pip install tensorboard`") from None
        try:
            self._writer = SummaryWriter(os.path.join(folder, f"rank{rank}") if rank else folder, flush_secs=10)
        except OSError as error:
            raise ValueError(f"tensorboard: cannot write in {folder!r} ({error.strerror}); name another") from None
        self.close = self._writer.close

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)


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
