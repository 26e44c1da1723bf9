"""Lets any optimizer step some 16-bit weights in float32, and keeps what their dtype would drop.

For the time of a step, float32 stand-ins take the weights' places in the optimizer. The weights themselves keep their
dtype throughout, since changing it would cut the hooks of DistributedDataParallel.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from freebench._core.nests import is_floating
from freebench._core.patches import patched
from freebench._engine import native

from .plan import PlannedUpdate

RESIDUAL = "freebench_residual"
"""In a weight's optimizer state, so that a checkpoint holds it: what the weight lacks of its float32 value."""


def wide_value(weight: torch.Tensor, state: dict[str, Any]) -> torch.Tensor:
    return weight.detach().float().add_(state[RESIDUAL]) if RESIDUAL in state else weight.detach()


def _cast_state(state: dict[str, Any], like: torch.Tensor, dtype: torch.dtype, kept: tuple[str, ...] = ()) -> None:
    """Only what has a value for each of the weight's. A count of steps is no part of that."""
    for key, value in state.items():
        is_plain = type(value) in (torch.Tensor, type(like.data)) and is_floating(value)
        if is_plain and value.dim() and value.shape == like.shape and key not in kept and "*" not in kept:
            state[key] = value.to(dtype)


class WideUpdates:
    def __init__(self, planned: list[tuple[torch.Tensor, PlannedUpdate]]) -> None:
        self._planned = WeakIdKeyDictionary()
        for weight, update in planned:
            self._planned.setdefault(weight, update)
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._hooks = ExitStack()
        self._replaced: list[tuple[Optimizer, list[torch.Tensor], int, torch.Tensor]] = []
        self._generators: dict[torch.device, torch.Generator] = {}

    def install(self) -> Callable[[], None]:
        """Returns what removes it."""
        self._hooks.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(self._meet)))
        self._hooks.enter_context(patched(Optimizer, "load_state_dict", self._load))
        self._hooks.enter_context(patched(Optimizer, "zero_grad", self._with_real_weights))
        self._hooks.callback(self._restore_state)
        return self._hooks.close

    def _with_real_weights(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A step may clear its gradients itself, or may have failed halfway."""
        self._narrow()
        original(*args, **kwargs)

    def _restore_state(self) -> None:
        """A fused optimizer takes only state that has its weight's dtype."""
        self._narrow()
        for optimizer in self._known:
            for weight in (weights[index] for weights, index in self._places(optimizer)):
                optimizer.state.get(weight, {}).pop(RESIDUAL, None)
                _cast_state(optimizer.state.get(weight, {}), weight, weight.dtype)

    def _places(self, optimizer: Optimizer) -> Iterator[tuple[list[torch.Tensor], int]]:
        for group in optimizer.param_groups:
            for index, weight in enumerate(group["params"]):
                if weight in self._planned and weight.dtype in (torch.float16, torch.bfloat16):
                    yield group["params"], index

    def _meet(self, optimizer: Optimizer, *_: object) -> None:
        """Every other hook is to see the real weights, so ours are the last before a step and the first after it."""
        self._narrow()  # an outer optimizer may have the same weights, or the last step has failed
        if optimizer not in self._known and next(self._places(optimizer), None):
            self._known.add(optimizer)
            self._hooks.enter_context(optimizer.register_step_pre_hook(torch.compiler.disable(self._before)))
            after = optimizer.register_step_post_hook(torch.compiler.disable(lambda *_: self._narrow()))
            self._hooks.enter_context(after).hooks_dict_ref().move_to_end(after.id, last=False)  # type: ignore[union-attr]

    def _before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._widen(optimizer)
        if not callable(closure):
            return None

        def with_real_weights() -> Any:
            self._narrow()
            loss = closure()
            self._widen(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], with_real_weights, *args[2:]), kwargs
        return args, kwargs | {"closure": with_real_weights}

    @torch.no_grad()
    def _widen(self, optimizer: Optimizer) -> None:
        for weights, index in self._places(optimizer):
            if (weight := weights[index]).grad is None:
                continue
            state = optimizer.state.pop(weight, {})
            stand_in = weights[index] = wide_value(weight, state).float().requires_grad_(weight.requires_grad)
            stand_in.grad = weight.grad.float()
            vars(stand_in).update(vars(weight))
            state.pop(RESIDUAL, None)
            _cast_state(state, weight, torch.float32)
            optimizer.state[stand_in] = state
            self._replaced.append((optimizer, weights, index, weight))

    @torch.no_grad()
    def _narrow(self) -> None:
        while self._replaced:
            optimizer, weights, index, weight = self._replaced.pop()
            stand_in, weights[index], update = weights[index], weight, self._planned[weight]
            if stand_in.grad is None or weight.grad is None:
                weight.grad = None
            elif stand_in.grad._version:
                weight.grad.copy_(stand_in.grad)
            state = optimizer.state.pop(stand_in, {})
            _cast_state(state, weight, weight.dtype, update.state)
            if update.by == "stochastic":
                native.round_stochastically(weight, stand_in, self._uniform(weight))
            else:
                state[RESIDUAL] = native.round_and_keep_rest(weight, stand_in, update.by == "wide")
            optimizer.state[weight] = state

    def _uniform(self, like: torch.Tensor) -> torch.Tensor:
        """From a generator of its own, which gives every rank the same draws and leaves the program's alone."""
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(0)
        return torch.rand(like.shape, generator=self._generators[like.device], device=like.device)

    @contextmanager
    def _as_float32(self, optimizer: Optimizer) -> Iterator[None]:
        weights = {}
        for group, index in self._places(optimizer):
            empty = group[index].new_empty((), dtype=torch.float32).expand(group[index].shape)
            weights[empty], group[index] = group[index], empty
        try:
            yield
        finally:
            for loaded in optimizer.param_groups:
                loaded["params"][:] = [weights.get(each, each) for each in loaded["params"]]
            for empty, weight in weights.items():
                if empty in optimizer.state:
                    optimizer.state[weight] = optimizer.state.pop(empty)

    def _load(self, original: Callable[..., None], optimizer: Optimizer, state_dict: Any) -> None:
        """torch casts the state that it loads to its weight's dtype."""
        with self._as_float32(optimizer):
            original(optimizer, state_dict)
