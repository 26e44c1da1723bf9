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
from freebench._core.plans.wide_updates import RESIDUAL, wide_value
from freebench._engine import native

Tensors = list[torch.Tensor | None]


class StepEnded(BaseException):
    """Stops the program. It is no Exception, so that the program's own handlers let it through."""


@dataclass
class Outcome:
    """What a trial has left, as plain values and tensors, since it may come from another process."""

    outputs: Tensors = field(default_factory=list)
    gradients: Tensors = field(default_factory=list)
    """Like the weights, each is condensed if it is large."""
    gradient_sizes: list[int] = field(default_factory=list)
    weights_before: Tensors = field(default_factory=list)
    weights_after: Tensors = field(default_factory=list)
    report: dict[str, Any] = field(default_factory=dict)
    """The engine's, if it ran."""
    classes: dict[str, str] = field(default_factory=dict)
    """Of all modules, by path."""
    returns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The dtypes of each module's floating results."""
    update_sites: list[tuple[str, int]] = field(default_factory=list)
    """Where the optimizer was told to step. One step is too few for a finding to say so."""
    has_narrow_weights: bool = False
    """Whether an optimizer has stepped weights of 16 bits."""
    is_random: bool = False
    """Whether the step has drawn from torch's default generators."""
    seconds: float = 0.0
    bytes: int = 0
    """That the calls of the forward pass read and write."""
    survey: dict[str, Any] = field(default_factory=dict)


def _unwind(error: Exception | None = None) -> NoReturn:
    raise error or StepEnded


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Of a DTensor, its shard."""
    local = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()  # type: ignore[attr-defined]
    dense: torch.Tensor = local.to_dense().as_subclass(torch.Tensor)
    return dense


def _generator_states() -> list[torch.Tensor]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return [torch.get_rng_state(), *([torch.get_device_module(accelerator).get_rng_state()] if accelerator else [])]


def weights_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class _LossRecorder(TorchFunctionMode):
    def __init__(self, trial: "Trial") -> None:
        super().__init__()
        self.trial = trial

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.trial.has_ended:
            return func(*args, **(kwargs or {}))
        if func in (torch.Tensor.backward, torch.autograd.backward):
            self.trial.ran_backward = True
            self.trial.keep_outputs(args[0])
        if func is _torch.find("_amp_update_scale_"):
            self.trial.scaler_updates()
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and self.trial.is_counting and type(result) is torch.Tensor:
            is_new = result._base is None and all(result is not each for each in args)
            if is_new and getattr(func, "__name__", "") != "__get__":
                moved = (each for each in (*args, result) if isinstance(each, torch.Tensor))
                self.trial.values.bytes += sum(each.numel() * each.itemsize for each in moved)
        return result


class Trial:
    """Runs under the engine with `settings`, or with the plan `casts` applied, or plainly. The step calls the methods.

    The arguments of any trial are plain values, so that another process can make it."""

    lets_step_end = True
    """Whether the program can go on after `stop`."""

    def __init__(
        self, settings: Mapping[str, object] | None = None, casts: Any = None, notes_returns: bool = False
    ) -> None:
        self._settings, self._notes_returns = settings, notes_returns
        self.casts = None if casts is None else Plan._of(casts)
        self._stack = ExitStack()
        self.values = Outcome()
        self.ran_backward = self.has_ended = False
        self.is_counting = True
        self._generators: list[torch.Tensor] = []
        self.run: Run | None = None
        self.models: list[torch.nn.Module] = []
        self.stop: Callable[..., None] = _unwind
        """Ends the trial early; with an error, if it is given one. A script that owes more steps goes on."""

    def begin(self, model: torch.nn.Module) -> None:
        self.models.append(model)
        self._generators = _generator_states()
        if self.casts is not None:
            self._stack.callback(apply(model, self.casts))
        for path, module in named_modules([("", model)]).items() if self._notes_returns else ():
            self._stack.enter_context(module.register_forward_hook(functools.partial(self._note_returns, path)))
        if self._settings is not None:
            options = updated(native.Options(), {"quiet": True, **self._settings, "handler": "check"})
            options.handler = str(self._settings.get("handler", "check"))  # it may be an internal one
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
        was_counting, self.is_counting = self.is_counting, False
        with self.run._paused() if self.run else nullcontext():
            yield
        self.is_counting = was_counting
        self.values.seconds -= time.perf_counter()

    def _copies(self, tensors: Iterable[torch.Tensor]) -> Tensors:
        with self.unwatched():
            return [plain(each).to("cpu", copy=True) for each in tensors]

    def _condensed(self, tensors: Iterable[torch.Tensor | None]) -> Tensors:
        with self.unwatched():
            return [None if each is None else native.condensed(plain(each)) for each in tensors]

    def keep_outputs(self, output: object) -> None:
        tensors = floating_tensors(output)
        if self.run is not None:
            for tensor in tensors:
                tensor.resolve_conj()  # tells the engine that the program reads it
        self.values.outputs += self._copies(tensors)

    def keep_gradients(self, weights: Iterable[torch.Tensor]) -> None:
        weights = list(weights)
        self.values.gradients += self._condensed(weight.grad for weight in weights)
        self.values.gradient_sizes += [weight.numel() for weight in weights]

    def _keep_weights(self, optimizer: torch.optim.Optimizer, into: Tensors) -> None:
        """What a weight's dtype cannot hold of it is in its twin, or in its residual."""
        is_fixed = self.run is not None and self._settings is not None and self._settings.get("handler") != "check"

        def whole(weight: torch.Tensor) -> torch.Tensor:
            if RESIDUAL in (state := optimizer.state.get(weight, {})):
                return wide_value(weight, state)
            is_after = into is self.values.weights_after
            return self.run._session.wide_value(weight) if self.run and is_fixed and is_after else weight

        into += self._condensed(map(whole, weights_of(optimizer)))

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        self.is_counting = False
        self.values.update_sites += users_lines()[:1]
        self.values.has_narrow_weights |= any(each.itemsize == 2 for each in weights_of(optimizer))
        self.keep_gradients(weights_of(optimizer))
        self._keep_weights(optimizer, self.values.weights_before)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._keep_weights(optimizer, self.values.weights_after)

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
        with self.unwatched():
            self.values.is_random = not all(map(torch.equal, self._generators, _generator_states()))
        self.values.seconds += time.perf_counter()
        self.has_ended = True
        modules = named_modules(("", model) for model in self.models)
        self.values.classes = {
            path: f"{type(each).__module__}.{type(each).__qualname__}" for path, each in modules.items()
        }
        if self.run is not None:
            self.run._session.finish()
            self.values.report = self.run._report()
        return self.values

    def close(self) -> None:
        self._stack.close()
