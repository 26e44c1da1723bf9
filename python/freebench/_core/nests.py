"""Finds and replaces the tensors within whatever a program passes or returns."""

import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import torch

_FLOATING = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WHOLE = (torch.Tensor, torch.nn.Module, str, bytes, range, enum.Enum, type, types.ModuleType, types.FunctionType)


def _attributes(value: object) -> dict[str, Any] | None:
    slots = [vars(kind).get("__slots__", ()) for kind in type(value).__mro__]
    names = [
        f"_{kind.__name__.lstrip('_')}{name}" if name[:2] == "__" else name  # as Python spells a private name
        for kind, each in zip(type(value).__mro__, slots, strict=True)
        for name in ([each] if isinstance(each, str) else each)
        if name[-2:] != "__"
    ]
    if not names and not hasattr(value, "__dict__"):
        return None
    return {name: getattr(value, name) for name in names if hasattr(value, name)} | getattr(value, "__dict__", {})


def parts_of(value: Any, looks_into_objects: bool = True) -> dict[Any, Any] | None:
    """By key, index or attribute; None for a leaf. Without `looks_into_objects`, only a dataclass has attributes."""
    if isinstance(value, _WHOLE):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return dict(enumerate(value))
    return _attributes(value) if looks_into_objects or dataclasses.is_dataclass(value) else None


def named_leaves(
    value: object, looks_into_objects: bool = True, path: str = "", around: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """With paths such as "['logits'][0]" or ".hidden". A reference to what lies around it is left out."""
    if (parts := parts_of(value, looks_into_objects)) is None:
        yield path, value
    elif torch.compiler.is_compiling() or id(value) not in around:
        around = around if torch.compiler.is_compiling() else (*around, id(value))
        for key, part in parts.items():
            step = f"[{key!r}]" if isinstance(value, Mapping | Sequence) else f".{key}"
            yield from named_leaves(part, looks_into_objects, path + step, around)


def leaves_of(value: object, looks_into_objects: bool = True) -> list[Any]:
    return [leaf for _, leaf in named_leaves(value, looks_into_objects)]


def is_floating(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _FLOATING


def floating_tensors(value: object, looks_into_objects: bool = True) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value, looks_into_objects) if is_floating(leaf)]


def map_tensors(
    function: Callable[[torch.Tensor], torch.Tensor],
    value: Any,
    looks_into_objects: bool = False,
    in_place: bool = False,
) -> Any:
    """Whatever holds a tensor that `function` replaces is copied; with `in_place`, only if it cannot be changed."""

    def visit(value: Any, around: tuple[int, ...]) -> list[Any]:
        """What takes its place, if anything does. torch.compile can tell only tensors apart by their identity."""
        if isinstance(value, torch.Tensor):
            return [] if (new := function(value)) is value else [new]
        parts = parts_of(value, looks_into_objects) or {}
        if not torch.compiler.is_compiling():
            parts, around = {} if id(value) in around else parts, (*around, id(value))
        changed = {key: new for key, part in parts.items() for new in visit(part, around)}
        return [_with_parts(value, parts, changed, in_place)] if changed else []

    return [*visit(value, ()), value][0]


def _with_parts(value: Any, parts: dict[Any, Any], changed: dict[Any, Any], in_place: bool) -> Any:
    if isinstance(value, tuple):
        items = list((parts | changed).values())
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return parts | changed
    made = value if in_place else copy.copy(value)
    for key, new in changed.items():
        if isinstance(made, MutableMapping | MutableSequence):
            made[key] = new
        else:
            object.__setattr__(made, key, new)  # also if it is frozen
    return made


def items_in(value: object) -> list[Any]:
    """The leaves of tuples, lists and dicts, as operators and kernels take them."""
    if not isinstance(value, tuple | list | dict):
        return [value]
    return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in items_in(item)]


def map_items(function: Callable[[Any], Any], value: Any, kind: type = object) -> Any:
    """A copy, in which `function` has replaced those of `items_in` that are of this kind."""
    if isinstance(value, dict):
        return {key: map_items(function, item, kind) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_items(function, item, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value) if isinstance(value, kind) else value


def fresh_copies(value: Any) -> Any:
    """With a copy of each tensor, which has no history."""
    return map_tensors(lambda each: each.detach().clone().requires_grad_(each.requires_grad), value)
