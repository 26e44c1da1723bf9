"""One step of a script as a trial's step. Each trial runs the script from its start, and stops it after the step."""

import importlib
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks

from freebench._capture.steps import on_step_end
from freebench._core import _torch
from freebench._core.script.trial import Script, TrialProcess

from .model_step import once_gradients_are_there, weights_of
from .trial import Outcome, Trial


class ScriptStep:
    def __init__(self, script: Script, step: int) -> None:
        if step < 0:
            raise ValueError(f"step: expected a number from 0 up, got {step}")
        script.require_guard(step)
        self._script, self._step = script, step

    def run(self, kind: type[Trial], **arguments: Any) -> Outcome:
        task = {"step": self._step, "kind": [kind.__module__, kind.__name__], "arguments": arguments}
        out = (arguments.get("settings") or {}).get("out")
        return Outcome(**self._script.run(__name__, task, [pathlib.Path(out)] if out else []))


class Process(TrialProcess):
    """Runs the trial from the first module call of the step to the end of its optimizer's step."""

    def __init__(self, settings: str, main: int) -> None:
        super().__init__(settings, main)
        module, name = self.task["kind"]
        self._trial: Trial = getattr(importlib.import_module(module), name)(**self.task["arguments"])
        self._trial.stop = self.stop
        self._steps = self._depth = 0
        self._has_begun = False
        module_hooks.register_module_forward_pre_hook(self._hook(self._enter))
        module_hooks.register_module_forward_hook(self._hook(self._leave), always_call=True)
        optimizer_hooks.register_optimizer_step_pre_hook(self._before_step)
        optimizer_hooks.register_optimizer_step_post_hook(self._hook(self._after_step))
        self._counting = on_step_end(self._count_step)

    def _hook(self, method: Callable[..., None]) -> Callable[..., None]:
        def hook(*arguments: object) -> None:
            try:
                if torch.utils.data.get_worker_info() is None:
                    method(*arguments)
            except Exception as error:
                self.stop(error)

        return hook

    def _enter(self, module: torch.nn.Module, _arguments: object) -> None:
        self._depth += 1
        if self._depth > 1 or self._steps < self.task["step"]:
            return
        if not self._has_begun and next(module.parameters(), None) is not None:
            self._has_begun = True
            self._trial.begin(module)
        elif self._has_begun and all(module is not each for each in self._trial.models):
            self._trial.models.append(module)

    def _leave(self, _module: object, _arguments: object, output: object) -> None:
        self._depth -= 1
        if self._depth > 0 or not self._has_begun or _torch.is_in_backward():
            return
        if output is None and self._trial.casts and isinstance(error := sys.exc_info()[1], Exception):
            self.stop(error)  # the casts have caused it
        self._trial.keep_outputs(output)

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        return once_gradients_are_there(lambda: self._hook(self._before_update)(optimizer), args, kwargs)

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._has_begun:
            self._trial.before_update(weights_of(optimizer))

    def _after_step(self, *_: object) -> None:
        if self._has_begun:
            self._trial.after_update()
            self.stop()

    def _count_step(self) -> None:
        self._steps += 1

    def has_trained(self) -> bool:
        return self._has_begun

    def end(self) -> None:
        if self._has_begun and not hasattr(sys, "last_value"):
            weights = (weight for model in self._trial.models for weight in model.parameters())
            self._hook(self._trial.keep_gradients)(weights)
        super().end()

    def conclude(self) -> object:
        if not self._has_begun:
            raise ValueError(
                f"step: the script called no module with parameters in step {self.task['step']}; "
                f"it took {self._steps} steps, which count from 0"
            )
        return vars(self._trial.outcome())
