"""`Trainer(callbacks=[FreebenchCallback(steps="0-4")])`"""

from typing import Any

from lightning.pytorch import Callback

from ._base import Watcher

__all__ = ["FreebenchCallback"]


class FreebenchCallback(Watcher, Callback):
    """Watches the training. Steps are numbered as `trainer.global_step`, and the keywords are those of `watch`."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(pl_module, trainer.global_step)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step % max(trainer.log_every_n_steps, 1) == 0:
            self._log(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer)
        self._end()

    def _log(self, trainer: Any) -> None:
        if figures := self._figures.take():
            for logger in trainer.loggers:
                logger.log_metrics(figures, step=trainer.global_step - 1)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end()
