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

_SCALE_FACTORS = (1, 2**-4, 2**-8, 2**-12, 2**-16)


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
        if any(map(torch.nn.parameter.is_lazy, model.parameters())):
            raise ValueError("model: it has lazy parameters, which a trial would initialise; call it once first")
        self._model, self._step = model, step or _call
        self._scale_factor: float | None = None
        self._batches = _first_batches(model, batch, batches, step is not None)
        self._state = State(model, self._batches, step)

    def batches(self) -> list[int]:
        return list(range(len(self._batches)))

    def run(self, kind: type[Trial], samples: Sequence[Sample] = (Sample(),), /, **arguments: Any) -> list[Outcome]:
        first = [] if self._scale_factor else [self._with_fitting_scale(lambda: kind(**arguments), samples[0])]
        return first + [self._run(kind(**arguments), each, {}) for each in samples[len(first) :]]

    def _with_fitting_scale(self, make: Callable[[], Trial], sample: Sample) -> Outcome:
        """A new loss scaler overflows on purpose. All trials then get the scale at which it would settle."""
        outcomes = []
        for self._scale_factor in _SCALE_FACTORS:
            skipped: dict[object, bool] = {}
            outcomes.append(self._run(make(), sample, skipped))
            if not all(each is None or each.numel() > 1 or each.isfinite() for each in outcomes[-1].outputs):
                break
            if not any(skipped.values()):
                return outcomes[-1]
        self._scale_factor = 1
        return outcomes[0]

    def _run(self, trial: Trial, sample: Sample, skipped: dict[object, bool]) -> Outcome:
        """Notes for each loss scaler whether it has skipped the update."""
        scales: dict[torch.amp.GradScaler, float] = {}

        def keep(*found: object) -> None:
            with trial.unwatched():
                self._state.add(*found)
                for each in found:
                    if isinstance(each, torch.amp.GradScaler) and each.is_enabled() and each not in scales:
                        scales[each] = each.get_scale() * (self._scale_factor or 1)
                        each.load_state_dict(each.state_dict() | {"scale": scales[each]})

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
            outcome = trial.outcome()
            skipped |= {each: each.get_scale() < scale for each, scale in scales.items()}
            return outcome
