"""`Trainer(..., callbacks=[FreebenchCallback(steps="0-4")])`"""

import sys
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from freebench._core.scalars import Worst

from ._base import Watcher

__all__ = ["FreebenchCallback"]


class _AddsFigures(TrainerCallback):
    def __init__(self, figures: Worst) -> None:
        self._figures = figures

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        figures = self._figures.take()
        kwargs["logs"].update(figures)
        for last in state.log_history[-1:]:
            last.update(figures)


class FreebenchCallback(Watcher, TrainerCallback):
    """Watches the training. Steps are numbered as `state.global_step`, and the keywords are those of `watch`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._begin(kwargs.get("model"), state.global_step)
        # The Trainer calls its loggers before the user's callbacks, and gives those no other way to reach them.
        handler = sys._getframe(1).f_locals.get("self")
        if isinstance(handler, CallbackHandler) and self._stack is not None:
            first = _AddsFigures(self._figures)
            handler.callbacks = [first, *handler.callbacks]
            self._stack.callback(
                lambda: setattr(handler, "callbacks", [c for c in handler.callbacks if c is not first])
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.run is not None:
            self.run.step()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end()
