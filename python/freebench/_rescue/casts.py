"""Applies a plan of modules, without the engine."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from .._advise.products import LoweredForward, format_named, is_product
from .._watch.options import Path
from .plan import Plan, PlannedModule, named_modules, require_modules

_FLOATING = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CASTS = {torch.Tensor.half: torch.float16, torch.Tensor.bfloat16: torch.bfloat16, torch.Tensor.float: torch.float32}


def _is_narrower(dtype: object, wide: torch.dtype) -> bool:
    return isinstance(dtype, torch.dtype) and dtype in _FLOATING and dtype.itemsize < wide.itemsize


def floating_tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.dtype in _FLOATING]


class _WideCasts(TorchFunctionMode):
    """Turns the casts that a module spells out, such as x.half(), into casts to the wide dtype."""

    def __init__(self, wide: torch.dtype) -> None:
        super().__init__()
        self.wide = wide

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CASTS and _is_narrower(_CASTS[func], self.wide):
            return args[0].to(self.wide, **kwargs)
        if func is not torch.Tensor.view:  # which reinterprets bits
            args = [self.wide if _is_narrower(each, self.wide) else each for each in args]
            kwargs = {key: self.wide if _is_narrower(each, self.wide) else each for key, each in kwargs.items()}
        return func(*args, **kwargs)


class _WideForward:
    """Stands in for a module's forward. The weights keep their dtype: wide copies take their place during a call."""

    def __init__(self, module: torch.nn.Module, planned: PlannedModule) -> None:
        self.module = module
        self.__wrapped__ = module.forward  # inspect.signature follows this
        self.had_own = "forward" in vars(module)
        self.wide: torch.dtype = getattr(torch, planned.dtype)
        self.returns: list[torch.dtype] = [getattr(torch, name) for name in planned.returns]

    def remove(self) -> None:
        if self.had_own:
            self.module.forward = self.__wrapped__
        else:
            del self.module.forward

    def _widen(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.wide) if _is_narrower(tensor.dtype, self.wide) else tensor

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owned: list[tuple[dict[str, Any], str, torch.Tensor, bool]] = []
        for each in self.module.modules():
            tables: list[tuple[dict[str, Any], bool]] = [(each._parameters, False), (each._buffers, each.training)]
            for table, may_move in tables:
                for name, tensor in table.items():
                    if tensor is not None and _is_narrower(tensor.dtype, self.wide):
                        owned.append((table, name, tensor, may_move))
        given = floating_tensors((args, kwargs)) or [tensor for _, _, tensor, _ in owned]
        args, kwargs = tree_map_only(torch.Tensor, self._widen, (args, kwargs))

        copies = [self._widen(tensor) for _, _, tensor, _ in owned]
        for (table, name, _, _), copy in zip(owned, copies, strict=True):
            table[name] = copy
        try:
            device = given[0].device.type if given else "cpu"
            with torch.autocast(device, enabled=False), _WideCasts(self.wide):
                output = self.__wrapped__(*args, **kwargs)
        finally:
            for (table, name, tensor, may_move), copy in zip(owned, copies, strict=True):
                if table[name] is not copy:  # the module has replaced its buffer
                    table[name] = None if table[name] is None else table[name].to(tensor.dtype)
                    continue
                table[name] = tensor
                if may_move:  # running statistics
                    tensor.data.copy_(copy.detach())
        return self._narrowed(output, given)

    def _narrowed(self, output: Any, given: list[torch.Tensor]) -> Any:
        leaves, layout = tree_flatten(output)
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.dtype in _FLOATING]
        dtypes = self.returns if len(self.returns) == len(places) else [each.dtype for each in given[:1]] * len(places)
        for place, dtype in zip(places, dtypes, strict=False):
            leaves[place] = leaves[place].to(dtype)
        return tree_unflatten(leaves, layout)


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
    undo = ExitStack()
    for path, to in lowered.items():
        if not isinstance(modules[path].forward, LoweredForward):
            undo.callback(LoweredForward(modules[path], to).install())
    for planned in plan.modules:
        paths = planned._paths_among(modules)
        for path in paths:
            module, is_within_another = modules[path], any(path.startswith(f"{other}.") for other in paths)
            if not is_within_another and not isinstance(module.forward, _WideForward):
                module.forward = forward = _WideForward(module, planned)
                undo.callback(forward.remove)
    return undo.close
