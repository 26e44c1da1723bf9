"""What a rescue runs again and again, and the step of a model on a batch."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Protocol

import torch
from torch.optim import optimizer as optimizer_hooks

from freebench._core.nests import fresh_copies, leaves_of
from freebench._core.state import State, generators_kept

from .restoring import restoring
from .samples import MOST_BATCHES, Sample, inputs_for
from .trial import Outcome, StepEnded, Trial


class Step(Protocol):
    set_size: int
    """How many samples a set should have. That depends on what each costs."""

    def batches(self) -> list[int]:
        """The numbers of those that differ from each other."""

    def run(self, kind: type[Trial], samples: Sequence[Sample] = (Sample(),), /, **arguments: Any) -> list[Outcome]:
        """Run the step on each sample as a trial of this kind, always from the same state."""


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


def _is_list_of_batches(model: torch.nn.Module, given: object) -> bool:
    """A list is the arguments of one call, unless the model cannot take it so, or takes each item as keywords."""
    if not isinstance(given, list) or not given:
        return False
    signature = inspect.signature(model.forward)
    named = {name for name, each in signature.parameters.items() if each.kind != each.VAR_KEYWORD}
    if all(isinstance(each, Mapping) and not named.isdisjoint(each) for each in given):
        return True
    try:
        signature.bind(*given)
    except TypeError:
        return True
    return False


def _first_batches(model: torch.nn.Module, batch: Any, batches: Iterable[Any] | None, has_step: bool) -> list[Any]:
    if batches is None:
        is_source = isinstance(batch, Iterator | torch.utils.data.DataLoader)
        if not is_source and (has_step or not _is_list_of_batches(model, batch)):
            return [batch]
        batch, batches = None, batch
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping | str | torch.Tensor):
        raise ValueError(
            f"batches: expected a list of batches, a DataLoader or an iterator, got {type(batches).__name__}"
        )
    with generators_kept():  # a DataLoader draws its order
        taken = list(itertools.islice(itertools.chain([batch] * (batch is not None), batches), MOST_BATCHES))
    if not taken:
        raise ValueError("batches: there are none; an iterator may have been used up")
    return taken


class ModelStep:
    set_size = MOST_BATCHES // 2

    def __init__(
        self,
        model: torch.nn.Module,
        batch: Any,
        step: Callable[[Any, Any], Any] | None,
        batches: Iterable[Any] | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise ValueError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
        self._model, self._step = model, step or _call
        self._batches = _first_batches(model, batch, batches, step is not None)
        self._state = State(model, self._batches, step)

    def batches(self) -> list[int]:
        return list(range(len(self._batches)))

    def run(self, kind: type[Trial], samples: Sequence[Sample] = (Sample(),), /, **arguments: Any) -> list[Outcome]:
        return [self._run(kind(**arguments), each) for each in samples]

    def _run(self, trial: Trial, sample: Sample) -> Outcome:
        def keep(*found: object) -> None:
            with trial.unwatched():
                self._state.add(*found)

        def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
            return once_gradients_are_there(lambda: trial.before_update(optimizer), args, kwargs)

        with restoring(self._state, keep), ExitStack() as stack:
            stack.callback(trial.close)
            stack.enter_context(optimizer_hooks.register_optimizer_step_pre_hook(before_step))
            stack.enter_context(
                optimizer_hooks.register_optimizer_step_post_hook(lambda own, *_: trial.after_update(own))
            )
            self._model.zero_grad()
            if sample.batch:
                torch.manual_seed(-sample.batch)  # or all batches would have the same dropout
            batch = inputs_for(sample, fresh_copies(self._batches[sample.batch]))
            inputs = [each for each in leaves_of(batch) if isinstance(each, torch.Tensor) and each.requires_grad]
            with suppress(StepEnded):
                trial.begin(self._model)
                output = self._step(self._model, batch)
                trial.keep_outputs(output)
                if not trial.ran_backward and (loss := _loss_in(output)) is not None:
                    loss.backward()
                if not trial.values.gradients:
                    trial.keep_gradients([*self._model.parameters(), *inputs])
            return trial.outcome()
