"""One trial of a rescue: runs a training step under some settings, and keeps what it left behind."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from freebench._capture.host import Host
from freebench._capture.run import Run
from freebench._core import _torch
from freebench._core.markers import users_lines
from freebench._core.models import named_modules
from freebench._core.nests import floating_tensors
from freebench._core.options import updated
from freebench._core.plans.casts import apply
from freebench._core.plans.plan import Plan
from freebench._engine import native

Tensors = list[torch.Tensor | None]


class StepEnded(BaseException):
    """Stops the program. It is no Exception, so that the program's own handlers let it through."""


@dataclass
class Outcome:
    """What a trial has left, as plain values and tensors, since it may come from another process."""

    outputs: Tensors = field(default_factory=list)
    gradients: Tensors = field(default_factory=list)
    weights_before: Tensors = field(default_factory=list)
    weights_after: Tensors = field(default_factory=list)
    report: dict[str, Any] = field(default_factory=dict)
    """The engine's, if it ran."""
    paths: list[str] = field(default_factory=list)
    """Of all modules."""
    returns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The dtypes of each module's floating results."""
    update_sites: list[tuple[str, int]] = field(default_factory=list)
    """Where the optimizer was told to step. One step is too few for a finding to say so."""
    seconds: float = 0.0
    survey: dict[str, Any] = field(default_factory=dict)


def _unwind(error: Exception | None = None) -> NoReturn:
    raise error or StepEnded


def _plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Of a DTensor, its shard."""
    local = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()  # type: ignore[attr-defined]
    copy: torch.Tensor = local.to_dense().to("cpu", copy=True).as_subclass(torch.Tensor)
    return copy


class _LossRecorder(TorchFunctionMode):
    def __init__(self, trial: "Trial") -> None:
        super().__init__()
        self.trial = trial

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.backward, torch.autograd.backward):
            self.trial.ran_backward = True
            self.trial.keep_outputs(args[0])
        if func is _torch.find("_amp_update_scale_"):
            self.trial.scaler_updates()
        return func(*args, **(kwargs or {}))


class Trial:
    """Runs under the engine with `settings`, or with the plan `casts` applied, or plainly. The step calls the methods.

    The arguments of any trial are plain values, so that another process can make it."""

    def __init__(
        self, settings: Mapping[str, object] | None = None, casts: Any = None, notes_returns: bool = False
    ) -> None:
        self._settings, self._notes_returns = settings, notes_returns
        self.casts = None if casts is None else Plan._of(casts)
        self._stack = ExitStack()
        self._weights: list[torch.Tensor] = []
        self.values = Outcome()
        self.ran_backward = False
        self.run: Run | None = None
        self.models: list[torch.nn.Module] = []
        self.stop: Callable[..., NoReturn] = _unwind
        """Ends the step early; with an error, if it is given one."""

    def begin(self, model: torch.nn.Module) -> None:
        self.models.append(model)
        if self.casts is not None:
            self._stack.callback(apply(model, self.casts))
        for path, module in named_modules([("", model)]).items() if self._notes_returns else ():
            self._stack.enter_context(module.register_forward_hook(functools.partial(self._note_returns, path)))
        if self._settings is not None:
            options = updated(native.Options(), {"quiet": True, **self._settings})
            host = Host(model)
            host.is_silent = True  # a trial's filters may well match nothing
            self.run = self._stack.enter_context(Run(options, host, is_users=False))
        self._stack.enter_context(_LossRecorder(self))
        self.values.seconds = -time.perf_counter()

    def _note_returns(self, path: str, _module: object, _arguments: object, output: object) -> None:
        dtypes = (str(each.dtype).removeprefix("torch.") for each in floating_tensors(output, looks_into_objects=False))
        self.values.returns[path] = tuple(dtypes)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """For the trial's own work, which is neither widened nor timed."""
        self.values.seconds += time.perf_counter()
        with self.run._paused() if self.run else nullcontext():
            yield
        self.values.seconds -= time.perf_counter()

    def _copies(self, tensors: Iterable[torch.Tensor | None]) -> Tensors:
        with self.unwatched():
            return [None if each is None else _plain_copy(each) for each in tensors]

    def keep_outputs(self, output: object) -> None:
        tensors = floating_tensors(output)
        if self.run is not None:
            for tensor in tensors:
                tensor.resolve_conj()  # tells the engine that the program reads it
        self.values.outputs += self._copies(tensors)

    def keep_gradients(self, weights: Iterable[torch.Tensor]) -> None:
        self.values.gradients += self._copies(weight.grad for weight in weights)

    def before_update(self, weights: list[torch.Tensor]) -> None:
        self._weights = weights
        self.values.update_sites += users_lines()[:1]
        self.keep_gradients(weights)
        self.values.weights_before += self._copies(weights)

    def after_update(self) -> None:
        """An update that a weight's dtype cannot hold yet is in its twin."""
        is_fixed = self.run is not None and self._settings is not None and self._settings.get("handler") != "check"
        wide = self.run._session.wide_value if self.run and is_fixed else lambda weight: weight
        self.values.weights_after += self._copies(map(wide, self._weights))

    def scaler_updates(self) -> None:
        """With a loss that is not finite, a scaler skips this optimizer step and every later one."""
        with self.unwatched():
            is_lost = any(
                each is not None and each.numel() == 1 and not each.isfinite() for each in self.values.outputs
            )
        if is_lost:
            self.stop()

    def outcome(self) -> Outcome:
        """It leaves the modes and hooks in place, since it may be asked from within one."""
        self.values.seconds += time.perf_counter()
        self.values.paths = list(named_modules(("", model) for model in self.models))
        if self.run is not None:
            self.run._session.finish()
            self.values.report = self.run._report()
        return self.values

    def close(self) -> None:
        self._stack.close()
