"""What a rescue runs again and again, and the step of a model on a batch."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Protocol

import torch
from torch.optim import optimizer as optimizer_hooks

from freebench._core.nests import fresh_copies, leaves_of
from freebench._core.state import State

from .restoring import restoring
from .trial import Outcome, StepEnded, Trial


class Step(Protocol):
    def run(self, kind: type[Trial], **arguments: Any) -> Outcome:
        """Run the step as a trial of this kind, always from the same state."""


def weights_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def once_gradients_are_there(then: Callable[[], None], args: Any, kwargs: dict[str, Any]) -> Any:
    """For an optimizer's pre-hook, which returns the result. With a closure, as in Lightning, that has to run first."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return then()
    waiting = [then]

    def closure_first() -> Any:
        loss = closure()
        while waiting:
            waiting.pop()()
        return loss

    return (
        ((args[0], closure_first, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": closure_first})
    )


def _call(model: torch.nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _loss_in(output: Any) -> torch.Tensor | None:
    candidates = [output.get("loss") if isinstance(output, Mapping) else None, *leaves_of(output)]
    scalars = (
        each for each in candidates if isinstance(each, torch.Tensor) and each.numel() == 1 and each.requires_grad
    )
    return next(scalars, None)


class ModelStep:
    def __init__(self, model: torch.nn.Module, batch: Any, step: Callable[[Any, Any], Any] | None) -> None:
        self._model, self._batch, self._step = model, batch, step or _call
        self._state = State(model, batch, step)

    def run(self, kind: type[Trial], **arguments: Any) -> Outcome:
        trial = kind(**arguments)
        batch = fresh_copies(self._batch)
        inputs = [each for each in leaves_of(batch) if isinstance(each, torch.Tensor) and each.requires_grad]

        def keep(*found: object) -> None:
            with trial.unwatched():
                self._state.add(*found)

        def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
            return once_gradients_are_there(lambda: trial.before_update(weights_of(optimizer)), args, kwargs)

        with restoring(self._state, keep), ExitStack() as stack:
            stack.callback(trial.close)
            stack.enter_context(optimizer_hooks.register_optimizer_step_pre_hook(before_step))
            stack.enter_context(optimizer_hooks.register_optimizer_step_post_hook(lambda *_: trial.after_update()))
            self._model.zero_grad()
            with suppress(StepEnded):
                trial.begin(self._model)
                output = self._step(self._model, batch)
                trial.keep_outputs(output)
                if not trial.ran_backward and (loss := _loss_in(output)) is not None:
                    loss.backward()
                if not trial.values.gradients:
                    trial.keep_gradients([*self._model.parameters(), *inputs])
            return trial.outcome()
