"""Tells the engine where in a MindSpore program a call is, and what msprobe would name it."""

import pathlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import mindspore
from mindspore import communication, nn

from freebench._capture.host import Host
from freebench._capture.msprobe.host import MsprobeHost
from freebench._core.opaque import Frame, source_at
from freebench._engine import native

from .interception import Call


def cells_by_path(model: Any) -> dict[str, Any]:
    listed = dict(enumerate(model)) if isinstance(model, list | tuple) else model
    cells = {str(path): each for path, each in listed.items()} if isinstance(listed, Mapping) else {"": model}
    if model is not None and not all(isinstance(each, nn.Cell) for each in cells.values()):
        raise ValueError(f"model: expected a mindspore.nn.Cell, or a list or dict of them, got {type(model).__name__}")
    return {} if model is None else cells


def require_pynative() -> None:
    if mindspore.context._get_mode() == mindspore.GRAPH_MODE:
        raise ValueError(
            "mode: a dump of GRAPH_MODE needs Ascend's runtime, which freebench does not reach; use PYNATIVE_MODE. "
            "`freebench compare` reads the graph dumps that msprobe has written"
        )


def job_rank() -> int | None:
    return communication.get_rank() if communication.GlobalComm.INITED else None


class CellHost(Host):
    framework = "mindspore"
    call: Call | None = None

    def rank(self) -> int | None:
        if (rank := job_rank()) is not None:
            self.job = rank, communication.get_group_size()
        return super().rank()

    def may_unhook(self) -> bool:
        return False  # every step must end where the wrappers count

    @contextmanager
    def at(
        self, module: str | None, call: Call | None = None, line: Frame | None = None, is_backward: bool = False
    ) -> Iterator[None]:
        """Without `line`, the stack tells it."""
        source = source_at([line] if line else [], module)
        source.ordinal, source.is_backward = call.ordinal if call else None, is_backward
        self.call = call
        native.set_source(source)
        try:
            yield
        finally:
            native.set_source(None)
            self.call = None


class MsprobeCellHost(CellHost, MsprobeHost):
    def alias(self, op: str, step: int) -> str:
        return f"{op}.{self.call.ordinal}" if self.call else ""

    def table(self, step: int) -> pathlib.Path:
        return self._folder / "free_benchmark.csv"

    def spelt(self, dtype: str, shape: list[int]) -> list[str]:
        return [str(getattr(mindspore, dtype)), str(tuple(shape))]
