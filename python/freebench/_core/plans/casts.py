"""Applies a plan of modules, without the engine."""

from collections.abc import Callable
from contextlib import ExitStack

import torch

from freebench._core.models import named_modules
from freebench._core.options import Path

from .bypasses import close_bypasses
from .plan import Plan, PlannedModule, require_modules
from .products import LoweredForward, format_named, is_product
from .wide_forward import WideForward, WideWhenRepeated


def _products_named(name: str, modules: dict[str, torch.nn.Module]) -> list[str]:
    """A module includes those within it."""
    named = tuple(f"{path}." if path else "" for path in PlannedModule(name)._paths_among(modules))
    paths = [path for path, module in modules.items() if f"{path}.".startswith(named) and is_product(module)]
    if not paths:
        raise ValueError(
            f"plan: {name!r} holds no Linear, Conv1D or convolution with plain weights; take it out of `lowered`"
        )
    return paths


def apply(model: torch.nn.Module, plan: Plan | Path) -> Callable[[], None]:
    """Run the plan's modules in a wider dtype from now on, with casts and no second runs; and emulate those it lowers.

    The model's parameters, state_dict keys and dtypes stay as they are. Returns a function that undoes it.
    """
    if not isinstance(plan, Plan):
        plan = Plan.load(plan)
    if plan.lines:
        raise ValueError(
            f"plan: casts can widen modules, but this plan has the line {plan.lines[0]}. "
            "Use `freebench run --plan` or freebench.watch(plan=...), or edit that line"
        )
    modules = named_modules([("", model)])
    require_modules(plan, modules)
    lowered = {path: format_named(to) for name, to in plan.lowered for path in _products_named(name, modules)}
    lowered = {path: to for path, to in lowered.items() if LoweredForward.of(modules[path]) is None}
    undo = ExitStack()
    for path, to in lowered.items():
        undo.callback(LoweredForward(modules[path], to).install())
    wide: dict[str, PlannedModule] = {}
    for planned in reversed(plan.modules):
        paths = planned._paths_among(modules)
        wide |= {path: planned for path in paths if not any(path.startswith(f"{other}.") for other in paths)}
    close_bypasses(lowered | wide, modules, undo)
    for path, planned in wide.items():
        if WideForward.of(modules[path]) is None:
            undo.callback((outer := WideForward(modules[path], planned)).install())
            for within in list(modules[path].modules())[1:]:
                if not isinstance(within, torch.jit.ScriptModule):
                    undo.callback(WideWhenRepeated(within, planned, outer).install())
    return undo.close
