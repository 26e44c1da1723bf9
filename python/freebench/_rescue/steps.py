"""What a rescue runs again and again: a model on a batch, or one step of a script."""

import contextlib
import copy
import io
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy
import torch
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks
from torch.utils._pytree import tree_leaves, tree_map_only

from .._watch.steps import on_step_end
from .script import execute
from .trials import StepEnded, Trial


class Step(Protocol):
    def run(self, trial: Trial, note_returns: bool = False) -> None:
        """Run the step, always from the same state."""


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = [torch.accelerator.current_device_index()] if accelerator else []
    try:
        with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cpu"):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


@contextlib.contextmanager
def _model_kept(model: torch.nn.Module) -> Iterator[None]:
    """Within, the model starts with no gradients."""
    tables = [(table, dict(table)) for each in model.modules() for table in (each._parameters, each._buffers)]
    with _tensors_kept([*model.parameters(), *model.buffers()]):
        try:
            model.zero_grad()
            yield
        finally:
            _refill(tables)
            torch.clear_autocast_cache()


@contextlib.contextmanager
def _optimizer_kept(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Within, the optimizer works on a copy of its state."""
    originals: list[Any] = [optimizer.state, *optimizer.param_groups]
    tables = [(table, dict(table)) for table in originals]
    with _tensors_kept(_weights_of(optimizer)):
        try:
            optimizer.state.update({weight: copy.deepcopy(entry) for weight, entry in optimizer.state.items()})
            yield
        finally:
            _refill(tables)


@contextlib.contextmanager
def _tensors_kept(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    kept = [(tensor, tensor.data, tensor.detach().to("cpu", copy=True), tensor.grad) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, memory, values, gradient in kept:
            tensor.data = memory.copy_(values)
            tensor.grad = gradient


def _refill(tables: Sequence[tuple[Any, dict[Any, Any]]]) -> None:
    for table, content in tables:
        table.clear()
        table.update(content)


def _weights_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _call(model: torch.nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _loss_in(output: Any) -> torch.Tensor | None:
    candidates = [output.get("loss") if isinstance(output, Mapping) else None, *tree_leaves(output)]
    scalars = (
        each for each in candidates if isinstance(each, torch.Tensor) and each.numel() == 1 and each.requires_grad
    )
    return next(scalars, None)


class ModelStep:
    def __init__(self, model: torch.nn.Module, batch: Any, step: Callable[[Any, Any], Any] | None) -> None:
        self._model, self._batch, self._step = model, batch, step or _call

    def run(self, trial: Trial, note_returns: bool = False) -> None:
        batch = tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), self._batch)
        inputs = [each for each in tree_leaves(batch) if isinstance(each, torch.Tensor) and each.requires_grad]
        with generators_kept(), _model_kept(self._model), contextlib.ExitStack() as stack:

            def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
                with trial.unwatched():
                    stack.enter_context(_optimizer_kept(optimizer))
                trial.before_update(_weights_of(optimizer))

            stack.enter_context(optimizer_hooks.register_optimizer_step_pre_hook(before_step))
            stack.enter_context(optimizer_hooks.register_optimizer_step_post_hook(lambda *_: trial.after_update()))
            try:
                trial.begin(self._model, note_returns)
                output = self._step(self._model, batch)
                trial.keep_outputs(output)
                if not trial.ran_backward and (loss := _loss_in(output)) is not None:
                    loss.backward()
                if not trial.values.gradients:
                    trial.keep_gradients([*self._model.parameters(), *inputs])
            except StepEnded:
                pass
            finally:
                trial.end()


class _ScriptHooks:
    """Runs a trial from the first module call of a script's step to the end of its optimizer's step."""

    def __init__(self, trial: Trial, step: int, note_returns: bool) -> None:
        self.trial, self.steps_left, self.note_returns = trial, step, note_returns
        self.depth = 0
        self.has_begun = False

    def enter(self, module: torch.nn.Module, _arguments: object) -> None:
        self.depth += 1
        if self.depth > 1 or (self.steps_left > 0 and not self.has_begun):
            return
        if not self.has_begun and next(module.parameters(), None) is not None:
            self.has_begun = True
            self.trial.begin(module, self.note_returns)
        elif self.has_begun and all(module is not each for each in self.trial.models):
            self.trial.models.append(module)

    def leave(self, _module: object, _arguments: object, output: object) -> None:
        self.depth -= 1
        if self.depth == 0 and self.has_begun and torch._C._current_graph_task_id() < 0:
            self.trial.keep_outputs(output)

    def before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self.has_begun:
            self.trial.before_update(_weights_of(optimizer))

    def count_step(self) -> None:
        self.steps_left -= 1

    def after_step(self, *_: object) -> None:
        if self.has_begun:
            self.trial.after_update()
            raise StepEnded


class ScriptStep:
    """Each trial runs the script from its start, with every generator seeded alike, and stops it after the step."""

    def __init__(self, program: Sequence[str], as_module: bool, step: int) -> None:
        self._program, self._as_module, self._step = program, as_module, step

    def run(self, trial: Trial, note_returns: bool = False) -> None:
        hooks = _ScriptHooks(trial, self._step, note_returns)
        random.seed(0)
        numpy.random.seed(0)
        torch.manual_seed(0)
        with (
            module_hooks.register_module_forward_pre_hook(hooks.enter),
            module_hooks.register_module_forward_hook(hooks.leave, always_call=True),
            optimizer_hooks.register_optimizer_step_pre_hook(hooks.before_step),
            optimizer_hooks.register_optimizer_step_post_hook(hooks.after_step),
            on_step_end(hooks.count_step),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.suppress(StepEnded),
            contextlib.ExitStack() as stack,
        ):
            stack.callback(trial.end)
            try:
                execute(self._program, self._as_module)
            except SystemExit as ending:
                if ending.code:
                    raise
            if not hooks.has_begun:
                raise ValueError(
                    f"step: the script called no module with parameters in step {self._step}; "
                    f"it took {self._step - hooks.steps_left} steps, which count from 0"
                )
            trial.keep_gradients(weight for model in trial.models for weight in model.parameters())
