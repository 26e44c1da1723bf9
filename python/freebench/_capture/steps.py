"""Tells where the iterations of a training loop end, from its optimizers."""

import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from freebench._core import _torch
from freebench._core.failures import counting_failure
from freebench._core.patches import patched

_STEP = (_torch.find("Optimizer.profile_hook_step") or (lambda step: step))(lambda: None).__code__


def is_optimizer_step(code: Any) -> bool:
    return bool(code.co_filename == _STEP.co_filename and code.co_name == _STEP.co_name)


def is_within_another_optimizer() -> bool:
    """For an optimizer's hook."""
    return sum(is_optimizer_step(frame.f_code) for frame, _ in traceback.walk_stack(sys._getframe())) > 1


def _weights(optimizer: Optimizer) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group["params"]}


class _Iterations:
    """Optimizers of different weights that take turns, such as Muon and AdamW, share an iteration."""

    def __init__(self, end: Callable[[], None]) -> None:
        self._end = end
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._waiting: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # they have stepped in this iteration
        self._last: Callable[[], Optimizer | None] = lambda: None  # the one that ends an iteration
        self._is_last_new = False

    def stepped(self, optimizer: Optimizer) -> None:
        last, is_new = self._last(), optimizer not in self._known
        self._known.add(optimizer)
        if is_new and last is not None and _weights(optimizer).isdisjoint(_weights(last)):
            self._last, self._is_last_new = weakref.ref(optimizer), True  # it finishes the iteration that has ended
            self._waiting.clear()
        elif is_new or last is None or optimizer is last or optimizer in self._waiting:
            # If it has come twice with no end between, its first step was an iteration by itself after all.
            ends = 2 if optimizer in self._waiting or (self._is_last_new and optimizer is last) else 1
            self._last, self._is_last_new = weakref.ref(optimizer), False
            self._waiting.clear()
            for _ in range(ends):
                self._end()
        else:
            self._is_last_new = False
            self._waiting.add(optimizer)


class _Turns:
    """One optimizer may be given one group of weights after another, and be stepped for each, as under ZeRO."""

    def __init__(self) -> None:
        self._next_node: object = None
        self._done: set[int] = set()
        self._expected = 0
        self._turns = 0
        self._has_ended = True

    def iterations_ended_by(self, optimizer: Optimizer) -> int:
        weights, next_node = _weights(optimizer), (_torch.find("_get_sequence_nr") or object)()
        was_cut_short = False
        if next_node != self._next_node or not weights or not weights.isdisjoint(self._done):
            was_cut_short = not self._has_ended
            self._expected, self._turns, self._done, self._has_ended = self._turns, 0, set(), False
        self._next_node, self._turns = next_node, self._turns + 1
        self._done |= weights
        ends = not self._has_ended and self._turns >= self._expected
        self._has_ended |= ends
        return was_cut_short + ends


_WRAPPERS: dict[str, dict[str, Callable[..., Any]]] = {
    "torch.amp.grad_scaler": {"GradScaler.step": lambda _, optimizer, *__, **___: optimizer},
    "deepspeed.runtime.engine": {"DeepSpeedEngine._take_model_step": lambda engine, *_, **__: engine.optimizer},
    "megatron.core.optimizer.optimizer": dict.fromkeys(
        ("ChainedOptimizer.step", "MixedPrecisionOptimizer.step", "FP32Optimizer.step"), lambda own, *_, **__: own
    ),
}
"""Each makes one update, whether it steps several optimizers or none. The function gives the optimizer of a call."""


class _Steps:
    def __init__(self, end: Callable[[], None]) -> None:
        self.hooks = ExitStack()
        self._iterations = _Iterations(end)
        self._turns: weakref.WeakKeyDictionary[Optimizer, _Turns] = weakref.WeakKeyDictionary()
        self._thread = threading.local()

    def after_update(self, optimizer: Optimizer, *_given: object) -> None:
        if not getattr(self._thread, "is_within_wrapper", False) and not is_within_another_optimizer():
            for _ in range(self._turns.setdefault(optimizer, _Turns()).iterations_ended_by(optimizer)):
                self._iterations.stepped(optimizer)

    def _around(self, optimizer_of: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if getattr(self._thread, "is_within_wrapper", False):
            return original(*args, **kwargs)
        self._thread.is_within_wrapper = True
        try:
            result = original(*args, **kwargs)
        finally:
            self._thread.is_within_wrapper = False
        if hasattr(optimizer := optimizer_of(*args, **kwargs), "param_groups"):
            self.after_update(optimizer)
        return result

    def patch(self, module: ModuleType) -> None:
        for name, optimizer_of in _WRAPPERS[module.__name__].items():
            owner, method = name.split(".")
            if hasattr(getattr(module, owner, None), method):
                around = functools.partial(self._around, optimizer_of)
                self.hooks.enter_context(patched(getattr(module, owner), method, around))


_active: list[_Steps] = []
_awaited: set[str] = set()


def _on_import(module: ModuleType) -> None:
    for steps in _active:
        steps.patch(module)


def not_compiled(hook: Callable[..., None]) -> Any:
    return (_torch.find("_disable_dynamo") or torch.compiler.disable)(lambda *given: hook(*given))


def on_step_end(end: Callable[[], None]) -> ExitStack:
    """Calls `end` after each iteration, also one whose update a loss scaler skips, until the result is closed."""
    steps = _Steps(end)
    _active.append(steps)
    steps.hooks.callback(_active.remove, steps)
    steps.hooks.enter_context(register_optimizer_step_post_hook(not_compiled(steps.after_update)))
    for name in _WRAPPERS:
        if name in sys.modules:
            steps.patch(sys.modules[name])
        elif name not in _awaited:
            _awaited.add(name)
            wrapt.register_post_import_hook(_on_import, name)
    return steps.hooks


def on_update(begin: Callable[[list[torch.Tensor]], None]) -> ExitStack:
    """Calls `begin` before each step of an optimizer, with the first and the last weight that has a gradient."""

    def before_update(optimizer: Optimizer, *_: object) -> None:
        weights = []
        with counting_failure("steps of optimizers"):
            weights = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        begin([getattr(each, "_local_tensor", each) for each in weights[:1] + weights[1:][-1:]])

    hooks = ExitStack()
    hooks.enter_context(register_optimizer_step_pre_hook(not_compiled(before_update)))
    return hooks
