"""Connects a session to a MindSpore program."""

from collections.abc import Callable
from typing import Any

from mindspore import nn
from mindspore.experimental.optim import Optimizer

from freebench._engine import native

from .checking import Checker
from .host import CellHost
from .interception import Call, Interception
from .recording import Recorder


class Watching:
    """Within a `with` block, the program's calls reach the session."""

    def __init__(self, session: native.Session, host: CellHost, options: native.Options, cells: dict[str, Any]) -> None:
        self.handler = (Recorder if options.handler == "record" else Checker)(session, host, options)
        self.after_update: Callable[[], None] = lambda: None
        self._interception = Interception(self, cells)
        if isinstance(self.handler, Recorder):
            self.handler.aside = self._interception.aside

    def __enter__(self) -> None:
        self._interception.__enter__()

    def __exit__(self, *_: object) -> None:
        self._interception.flush()
        self._interception.__exit__()

    def flush(self) -> None:
        self.handler.flush()

    def end_step(self) -> None:
        self._interception.flush()
        self._interception.end_step()

    def function(self, call: Call) -> Any:
        return self.handler.function(call)

    def cell(self, cell: Any, path: str, proceed: Callable[[], Any], arguments: object, keywords: object) -> Any:
        if not isinstance(cell, nn.Optimizer | Optimizer):
            return self.handler.cell(cell, path, proceed, arguments, keywords)
        self._interception.flush()
        result = proceed()
        self.after_update()
        return result
