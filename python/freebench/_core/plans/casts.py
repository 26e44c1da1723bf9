"""Applies a plan, without the engine."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from freebench._core.models import before_next_model, named_modules, weights_by_name
from freebench._core.options import Path

from .bypasses import close_bypasses
from .plan import Plan, PlannedModule, PlannedUpdate, require_modules
from .products import LoweredForward, format_named, is_product
from .wide_forward import WideForward, WideWhenRepeated
from .wide_lines import WideLines
from .wide_updates import WideUpdates


def _products_named(name: str, modules: dict[str, torch.nn.Module]) -> list[str]:
    """A module includes those within it."""
    named = tuple(f"{path}." if path else "" for path in PlannedModule(name)._paths_among(modules))
    paths = [path for path, module in modules.items() if f"{path}.".startswith(named) and is_product(module)]
    if not paths:
        raise ValueError(
            f"plan: {name!r} holds no Linear, Conv1D or convolution with plain weights; take it out of `lowered`"
        )
    return paths


def _wide_forward(module: torch.nn.Module, planned: PlannedModule) -> WideForward:
    if planned.dtype not in ("bfloat16", "float32", "float64"):
        raise ValueError(f"plan: {planned.name!r} has the dtype {planned.dtype!r}; choose bfloat16, float32 or float64")
    return (WideLines if planned.lines else WideForward)(module, planned)


def _planned_weights(plan: Plan, model: torch.nn.Module) -> list[tuple[torch.Tensor, PlannedUpdate]]:
    weights = weights_by_name(named_modules([("", model)]))
    for update in plan.updates:
        if update.by not in ("compensated", "wide", "stochastic"):
            raise ValueError(f"plan: {update.name!r} has by={update.by!r}; choose compensated, wide or stochastic")
    return [(weights[name], update) for update in plan.updates for name in update._names_among(weights)]


def apply(model: torch.nn.Module, plan: Plan | Path | None) -> Callable[[], None]:
    """Put a plan to work from now on, with ordinary casts and no second runs. Returns a function that undoes it.

    The plan's modules and their lines run in a wider dtype, its `updates` are made in float32 by whichever optimizer
    has those weights, and the modules that it lowers are emulated. The model's parameters, state_dict keys and dtypes
    stay as they are.
    """
    if plan is None:
        raise ValueError(
            "plan: there is none to apply. A rescue has no plan if the step needs none, or if no precision helps; "
            "its `outcome` says which"
        )
    if not isinstance(plan, Plan):
        plan = Plan.load(plan)
    if plan.lines:
        raise ValueError(
            f"plan: it has the line {plan.lines[0]}, which belongs to none of its modules, so casts cannot reach it. "
            "Use `freebench run --plan` or freebench.watch(plan=...), or edit that line"
        )
    weights = _planned_weights(plan, model)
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
        if WideForward.of(modules[path]) is None and WideLines.of(modules[path]) is None:
            undo.callback((outer := _wide_forward(modules[path], planned)).install())
            for within in list(modules[path].modules())[1:]:
                if not isinstance(within, torch.jit.ScriptModule):
                    undo.callback(WideWhenRepeated(within, planned, outer).install())
    if weights:
        undo.callback(WideUpdates(weights).install())
    return undo.close


def applied_under_fix(plan: Plan, models: Mapping[str, torch.nn.Module]) -> ExitStack:
    """For `watch(plan=...)`: the casts that fix mode cannot stand in for, until the result is closed."""
    undo, casts = ExitStack(), dataclasses.replace(plan, lines=())

    def apply_if_it_fits(model: torch.nn.Module, inputs: Any) -> Any:
        try:
            undo.callback(apply(model, casts))
        except ValueError:  # the program calls another model first
            undo.callback(before_next_model(apply_if_it_fits))
        return inputs

    if plan._needs_apply and models:
        undo.callback(apply(models[""] if "" in models else torch.nn.ModuleDict(models), casts))
    elif plan._needs_apply:
        undo.callback(before_next_model(apply_if_it_fits))
    return undo
