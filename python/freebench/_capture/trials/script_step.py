"""Steps of a script as a trial's step. Each run starts the script anew, and stops it after the last of those steps.

The script's later steps supply further batches. The model and its optimizers are put back before each of them, so that
all begin from the same weights, and a NaN in one does not spoil the next.
"""

import hashlib
import importlib
import itertools
import pathlib
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks

from freebench._capture.steps import is_within_another_optimizer, on_step_end
from freebench._core import _torch
from freebench._core.models import before_next_model
from freebench._core.nests import leaves_of
from freebench._core.script import ScriptError
from freebench._core.script.trial import Script, TrialProcess
from freebench._core.state import State

from .model_step import once_gradients_are_there
from .restoring import keeping
from .samples import MOST_BATCHES, Sample, inputs_for
from .trial import Outcome, Trial


class ScriptStep:
    set_size = 1

    def __init__(self, script: Script, step: int) -> None:
        if step < 0:
            raise ValueError(f"step: expected a number from 0 up, got {step}")
        script.require_guard(step)
        self._script, self._step = script, step

    def batches(self) -> list[int]:
        """A script that can write might save a checkpoint in its later steps, so it gets none."""
        if not self._script.is_guarded:
            return [0]
        try:
            outcomes = self._start(Trial, [Sample(each) for each in range(MOST_BATCHES)], {})
        except ScriptError as error:  # it may stop by itself at a NaN
            if isinstance(error.__cause__, KeyboardInterrupt):
                raise
            return [0]
        inputs = [each.survey["inputs"] for each in outcomes]
        return [index for index, each in enumerate(inputs) if each not in inputs[:index]]

    def _start(self, kind: type[Trial], samples: Sequence[Sample], arguments: dict[str, Any]) -> list[Outcome]:
        task = {
            "step": self._step,
            "samples": samples,
            "kind": [kind.__module__, kind.__name__],
            "arguments": arguments,
        }
        out = (arguments.get("settings") or {}).get("out")
        return [Outcome(**each) for each in self._script.run(__name__, task, [pathlib.Path(out)] if out else [])]

    def run(self, kind: type[Trial], samples: Sequence[Sample] = (Sample(),), /, **arguments: Any) -> list[Outcome]:
        """A step that the script does not reach has an empty outcome."""
        outcomes: dict[Sample, Outcome] = {}
        while waiting := sorted(set(samples) - set(outcomes)):
            one_for_each_step = [next(each) for _, each in itertools.groupby(waiting, lambda each: each.batch)]
            chosen = one_for_each_step if kind.lets_step_end else waiting[:1]
            outcomes |= dict(itertools.zip_longest(chosen, self._start(kind, chosen, arguments), fillvalue=Outcome()))  # type: ignore[arg-type]
        return [outcomes[each] for each in samples]


def _digest(inputs: object) -> str:
    digest = hashlib.sha256()
    for each in leaves_of(inputs, looks_into_objects=False):
        if type(each) is torch.Tensor and each.layout == torch.strided and not each.is_nested:
            digest.update(each.detach().cpu().resolve_conj().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Process(TrialProcess):
    """A trial lasts from the first call of a model in its step to the end of its optimizer's step."""

    def __init__(self, settings: str, main: int) -> None:
        super().__init__(settings, main)
        module, name = self.task["kind"]
        self._kind: type[Trial] = getattr(importlib.import_module(module), name)
        self._samples = {each[0]: Sample(*each) for each in self.task["samples"]}
        self._trial: Trial | None = None
        self._last: Trial | None = None
        self._outcomes: list[Outcome] = []
        self._state: State | None = None
        self._steps = self._depth = self._batch = 0
        self._digest = ""
        self._is_waiting = False
        self._hooks = ExitStack()
        module_hooks.register_module_forward_pre_hook(self._hook(self._enter))
        module_hooks.register_module_forward_hook(self._hook(self._leave), always_call=True)
        optimizer_hooks.register_optimizer_step_pre_hook(self._before_step)
        optimizer_hooks.register_optimizer_step_post_hook(self._hook(self._after_step))
        self._counting = on_step_end(self._count_step)
        self._wait_for_model()

    def _hook(self, method: Callable[..., None]) -> Callable[..., None]:
        def hook(*arguments: object) -> None:
            try:
                if torch.utils.data.get_worker_info() is None:
                    method(*arguments)
            except Exception as error:
                self.stop(error)

        return hook

    def _wait_for_model(self) -> None:
        if self._trial is None and not self._is_waiting and self._steps >= self.task["step"]:
            self._is_waiting = True
            before_next_model(self._begin)

    def _keep(self, *found: object) -> None:
        if self._state is not None:
            with self._trial.unwatched() if self._trial else ExitStack():
                self._state.add(*found)

    def _new_trial(self) -> Trial:
        """A step between the chosen ones runs with the same repairs, so that a loss scaler takes the same course."""
        arguments = self.task["arguments"]
        if self._batch in self._samples:
            return self._kind(**arguments)
        settings = arguments.get("settings") or {}
        is_repair = settings.get("handler") == "fix" or "plan" in settings
        return Trial(settings if is_repair else None, arguments.get("casts"))

    def _begin(self, model: torch.nn.Module, inputs: Any) -> Any:
        self._is_waiting = False
        try:
            if self._last is not None and self._state is not None:
                self._last.close()
                self._state.restore()
            elif max(self._samples) > 0:
                self._state = State(model)
                self._hooks.enter_context(keeping(self._keep, scalers=False))
            inputs = inputs_for(self._samples.get(self._batch, Sample()), inputs)
            self._digest = _digest(inputs)
            self._trial = self._new_trial()
            self._trial.stop = self._end_trial
            self._trial.begin(model)
        except Exception as error:
            self.stop(error)
        return inputs

    def _end_trial(self, error: Exception | None = None) -> None:
        if error is not None or self._batch >= max(self._samples):
            self.stop(error)
        self._keep_outcome()
        self._batch += 1
        self._wait_for_model()

    def _keep_outcome(self) -> None:
        if self._trial is not None:
            outcome, self._last, self._trial = self._trial.outcome(), self._trial, None
            outcome.survey["inputs"] = self._digest
            self._outcomes += [outcome] * (self._batch in self._samples)

    def _enter(self, module: torch.nn.Module, _arguments: object) -> None:
        self._depth += 1
        if self._depth == 1 and self._trial is not None and all(module is not each for each in self._trial.models):
            self._trial.models.append(module)

    def _leave(self, _module: object, _arguments: object, output: object) -> None:
        self._depth -= 1
        if self._depth > 0 or self._trial is None or _torch.is_in_backward():
            return
        if output is None and self._trial.casts and isinstance(error := sys.exc_info()[1], Exception):
            self.stop(error)  # the casts have caused it
        self._trial.keep_outputs(output)

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        if is_within_another_optimizer():
            return None
        return once_gradients_are_there(lambda: self._hook(self._before_update)(optimizer), args, kwargs)

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._trial is not None:
            self._trial.before_update(optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._trial is not None and not is_within_another_optimizer():
            self._trial.after_update(optimizer)
            self._end_trial()

    def _count_step(self) -> None:
        self._steps += 1
        self._wait_for_model()

    def has_trained(self) -> bool:
        return bool(self._trial or self._last)

    def end(self) -> None:
        if self._last is not None:  # what follows the last update, such as an evaluation, is no step
            self._trial = None
        if self._trial is not None and not hasattr(sys, "last_value"):
            weights = (weight for model in self._trial.models for weight in model.parameters())
            self._hook(self._trial.keep_gradients)(weights)
        super().end()

    def conclude(self) -> object:
        if not self.has_trained():
            raise ValueError(
                f"step: the script called no module with parameters in step {self.task['step']}; "
                f"it took {self._steps} steps, which count from 0"
            )
        self._keep_outcome()
        return [vars(each) for each in self._outcomes]
