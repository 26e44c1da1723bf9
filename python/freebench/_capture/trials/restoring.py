"""Puts back what a trial within this process has changed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from freebench._core.patches import patched
from freebench._core.state import State, generators_kept


@contextmanager
def keeping(keep: Callable[..., None], scalers: bool = True) -> Iterator[None]:
    """A library may hold its optimizers, schedulers and scalers out of reach, so `keep` gets each before it works."""

    def keeping_first(original: Callable[..., Any], owner: object, *args: Any, **kwargs: Any) -> Any:
        keep(owner)
        return original(owner, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(register_optimizer_step_pre_hook(lambda optimizer, *_: keep(optimizer)))
        stack.enter_context(patched(torch.optim.lr_scheduler.LRScheduler, "step", keeping_first))
        if scalers:
            stack.enter_context(patched(torch.amp.GradScaler, "scale", keeping_first))
        yield


@contextmanager
def restoring(state: State, keep: Callable[..., None]) -> Iterator[None]:
    with generators_kept(), ExitStack() as stack:
        stack.callback(state.restore)
        stack.enter_context(keeping(keep))
        yield
