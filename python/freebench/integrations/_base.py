import atexit
from contextlib import ExitStack
from typing import Any

import torch

from freebench._capture.run import Run, watch
from freebench._core.scalars import Worst, receiving


class Watcher:
    """The keywords are the options of `freebench.watch`. `run` holds the results once training has begun."""

    def __init__(self, **options: Any) -> None:
        watch(**options)  # a bad option fails here, not when the training starts
        self._options = options
        self._stack: ExitStack | None = None
        self._figures = Worst()
        self.run: Run | None = None

    def _begin(self, model: torch.nn.Module | None, step: int) -> None:
        self._end()
        self._stack = ExitStack()
        self._stack.enter_context(receiving(self._figures.add))
        self.run = self._stack.enter_context(watch(model, **self._options))
        self.run._session.set_step(step)
        atexit.register(self._end)  # not every framework tells its callbacks of an exception

    def _end(self) -> None:
        atexit.unregister(self._end)
        stack, self._stack = self._stack, None
        if stack is not None:
            stack.close()
