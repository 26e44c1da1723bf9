"""The gradient monitor: hands a model's gradients to the engine before each optimizer step."""

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from freebench._core import scalars
from freebench._core.messages import warn
from freebench._core.models import ModelFinder, Models, by_path
from freebench._core.options import updated
from freebench._core.ranks import current_rank
from freebench._engine import native

from .steps import is_within_another_optimizer


class GradientMonitor:
    """Within a `with` block, writes a summary of the gradients before each optimizer step.

    The options are `level`, `parameters`, `bounds`, `steps`, `ranks`, `out` and `tensorboard`; see docs/gradients.md.
    Without `model`, it takes the outermost module that the program calls. `step` numbers the next step.
    """

    def __init__(self, model: Models = None, **options: object) -> None:
        self._start(model, updated(native.MonitorOptions(), options))

    @classmethod
    def _with(cls, model: Models, options: native.MonitorOptions) -> "GradientMonitor":
        monitor = cls.__new__(cls)
        monitor._start(model, options)
        return monitor

    def _start(self, model: Models, options: native.MonitorOptions) -> None:
        self.step = 0
        self._models = by_path(model)
        self._engine = native.GradientMonitor(options)
        self._hooks: list[RemovableHandle] = []
        self._search: ModelFinder | None = None
        self._warned = False
        self._board_folder = options.tensorboard
        self._board: scalars.TensorBoard | None = None

    def __enter__(self) -> "GradientMonitor":
        if self._board_folder:
            self._board = scalars.TensorBoard(self._board_folder, current_rank())
        self._hooks.append(register_optimizer_step_pre_hook(lambda *_: self._record()))
        if not self._models:
            self._search = ModelFinder()
        return self

    def __exit__(self, *_: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self._search is not None:
            self._search.stop()
        if self._board is not None:
            self._board.close()
        if self.step == 0:
            warn("the gradient monitor recorded nothing, since no optimizer took a step")

    def _record(self) -> None:
        if is_within_another_optimizer():
            return
        if self._search is not None:
            self._search.stop()
            self._models = {str(index or ""): model for index, model in enumerate(self._search.models)}
        gradients = {}
        for path, model in self._models.items():
            for name, parameter in model.named_parameters(prefix=path):
                main = getattr(parameter, "main_grad", None)  # Megatron accumulates there
                gradients[name] = parameter.grad if main is None else main
        self._record_these(gradients, current_rank())

    def _record_these(self, gradients: dict[str, torch.Tensor | None], rank: int | None) -> None:
        problems, figures = self._engine.record(gradients, self.step, rank or 0)
        scalars.publish(self.step, figures)
        if self._board is not None:
            self._board.log(self.step, figures)
        self.step += 1
        if problems and not self._warned:
            self._warned = True
            warn(problems[0] + (f", and {len(problems) - 1} more" if len(problems) > 1 else ""))
