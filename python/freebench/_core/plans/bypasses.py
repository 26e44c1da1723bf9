"""Closes the ways on which a model uses a module's weights without calling it, and so would bypass a plan."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from .products import LoweredForward
from .stand_ins import StandIn, with_weights


def _do_nothing(*_: object) -> None:
    """torch's fused layers step aside for a module that has a hook."""


class _CallsProjection(StandIn):
    """MultiheadAttention never calls its `out_proj`. So it gets an identity in that place, and the call follows."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        projection: Any = self.module.out_proj
        weight, bias = projection.weight, projection.bias
        identity = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
        with with_weights(projection, {"weight": identity, "bias": None if bias is None else torch.zeros_like(bias)}):
            attended, attention = self.__wrapped__(*args, **kwargs)
        return projection(attended), attention


class _RoundsWeights(StandIn):
    """During a call, the lowered modules just within it hold their rounded weights, for whoever takes those."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self.lowered: list[LoweredForward] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for each in self.lowered:
                stack.enter_context(each.holding_rounded_weight())
            return self.__wrapped__(*args, **kwargs)


def _caller_of(path: str, modules: Mapping[str, torch.nn.Module]) -> torch.nn.Module | None:
    while path:
        path = path.rpartition(".")[0]
        if not isinstance(modules[path], torch.nn.ModuleList | torch.nn.ModuleDict):
            return modules[path]
    return None


def close_bypasses(paths: Collection[str], modules: Mapping[str, torch.nn.Module], undo: ExitStack) -> None:
    """`paths` are those of the modules whose forward has been replaced."""
    for path, module in modules.items():
        if isinstance(module, torch.nn.TransformerEncoder | torch.nn.TransformerEncoderLayer) and any(
            f"{each}.".startswith(f"{path}.".lstrip(".")) and each != path for each in paths
        ):
            undo.enter_context(module.register_forward_pre_hook(_do_nothing))
            if getattr(module, "use_nested_tensor", False):  # only the fused layer takes those
                undo.callback(setattr, module, "use_nested_tensor", True)
                vars(module)["use_nested_tensor"] = False
    for path in paths:
        caller, lowered = _caller_of(path, modules), LoweredForward.of(modules[path])
        if isinstance(caller, torch.nn.MultiheadAttention) and modules[path] is caller.out_proj:
            if _CallsProjection.of(caller) is None:
                undo.callback(_CallsProjection(caller).install())
        elif lowered and caller is not None and type(caller) is not torch.nn.Sequential:
            if _RoundsWeights.of(caller) is None:
                undo.callback(_RoundsWeights(caller).install())
            _RoundsWeights.of(caller).lowered.append(lowered)
            undo.callback(_RoundsWeights.of(caller).lowered.remove, lowered)
