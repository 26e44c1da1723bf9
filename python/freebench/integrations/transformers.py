"""`Trainer(..., callbacks=[FreebenchCallback(steps="0-4")])`"""

from typing import Any

from transformers import TrainerCallback

from ._base import Watcher

__all__ = ["FreebenchCallback"]


class FreebenchCallback(Watcher, TrainerCallback):
    """Watches the training. Steps are numbered as `state.global_step`, and the keywords are those of `watch`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._begin(kwargs.get("model"), state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.run is not None:
            self.run.step()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end()
