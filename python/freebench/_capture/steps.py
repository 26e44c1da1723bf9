"""Tells where the iterations of a training loop end, from its optimizers."""

import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from freebench._core import _torch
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
        self.updates = 0

    def stepped(self, optimizer: Optimizer) -> None:
        self.updates += 1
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


def on_step_end(end: Callable[[], None]) -> ExitStack:
    """Calls `end` after each iteration, also one whose update a GradScaler skips, until the result is closed."""
    iterations = _Iterations(end)

    def after_update(optimizer: Optimizer, *_: object) -> None:
        if not is_within_another_optimizer():
            iterations.stepped(optimizer)

    def scaler_step(original: Callable[..., Any], scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        before = iterations.updates
        result = original(scaler, optimizer, *args, **kwargs)
        if iterations.updates == before and isinstance(optimizer, Optimizer):
            after_update(optimizer)
        return result

    hooks, not_compiled = ExitStack(), _torch.find("_disable_dynamo") or torch.compiler.disable
    hooks.enter_context(register_optimizer_step_post_hook(not_compiled(after_update)))
    hooks.enter_context(patched(torch.amp.GradScaler, "step", scaler_step))
    return hooks
