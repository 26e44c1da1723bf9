"""Rebuilds a recorded call's arguments: from its tensors' files, or drawn to fit their statistics."""

import contextlib
import math
import os
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from freebench._core.dumps import BadTensor, Dump, tensor_of
from freebench._core.nests import items_in, map_items
from freebench._engine import native

from .operators import Skip

_DEEPEST = 16
_BYTES_FOR_EACH_VALUE = 128
"""A value, its result and their gradients, in their own dtype and several times in float64."""


class TheDevice:
    """Stands for the device of the run."""


@dataclass(frozen=True, eq=False)
class Operand:
    values: torch.Tensor
    """On the CPU."""
    requires_grad: bool
    stride: list[int] | None

    def laid_out(self, source: torch.Tensor) -> torch.Tensor:
        """A copy with the recorded strides, which choose among kernels. The call may write into it."""
        if self.stride is not None:
            with contextlib.suppress(RuntimeError):  # an expanded tensor cannot be written
                return source.new_empty_strided(source.shape, self.stride).copy_(source)
        return source.clone()


def dtype_named(name: object) -> torch.dtype | None:
    dtype = vars(torch).get(str(name).removeprefix("torch."))
    return dtype if isinstance(dtype, torch.dtype) else None


class Inputs:
    def __init__(self, dump: Dump, name: str, forward: dict[str, Any], backward: object) -> None:
        self._dump, self._seed = dump, zlib.crc32(name.encode(errors="replace")) << 16
        self._room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_FOR_EACH_VALUE
        self.are_drawn = False
        self.api = [*name.split("."), ""][1]
        arguments, keywords = forward.get("input_args", []), forward.get("input_kwargs", {})
        if not isinstance(arguments, list) or not isinstance(keywords, dict):
            raise Skip("its entry is damaged")
        self._tree = [self._value("", each) for each in arguments], self._value("", keywords | {"": None})
        del self._tree[1][""]
        self.operands = [each for each in items_in(self._tree) if isinstance(each, Operand)]
        gradients = backward.get("input") if isinstance(backward, dict) else None
        self.cotangents = [
            each.values if isinstance(each, Operand) else None for each in items_in(self._value("", gradients or []))
        ]
        outputs = forward.get("output")
        first = outputs[0] if isinstance(outputs, list) and outputs else None
        self.result_dtype = dtype_named(first.get("dtype")) if isinstance(first, dict) else None

    def argument(self, position: int, name: str, default: object) -> Any:
        arguments, keywords = self._tree
        return arguments[position] if position < len(arguments) else keywords.get(name, default)

    def given(self, tensors: list[torch.Tensor], device: torch.device) -> tuple[list[Any], dict[str, Any]]:
        """With these in place of the operands."""
        remaining = iter(tensors)
        tree = map_items(lambda _: device, self._tree, TheDevice)
        return map_items(lambda _: next(remaining), tree, Operand)  # type: ignore[no-any-return]

    def _value(self, key: str, recorded: Any, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            raise Skip("its entry is damaged")
        if isinstance(recorded, list):
            items = [self._value(key, each, depth + 1) for each in recorded]
            is_index = self.api.endswith("etitem__") and not all(isinstance(each, int) for each in items)
            return tuple(items) if is_index else items  # a dump spells tuples as lists
        if not isinstance(recorded, dict):
            return recorded
        if not isinstance(kind := recorded.get("type"), str):
            return {name: self._value(name, each, depth + 1) for name, each in recorded.items()}
        if "shape" in recorded and "dtype" in recorded:
            return self._operand(key, recorded)
        value = recorded.get("value")
        if kind == "torch.device" or (kind == "str" and (key == "device" or self.api == "to")):
            return TheDevice()
        if kind == "torch.dtype":
            if self.api == "view":
                raise Skip("it reinterprets bits")
            return dtype_named(value)
        if kind == "torch.memory_format" and isinstance(
            named := vars(torch).get(str(value).removeprefix("torch.")), torch.memory_format
        ):
            return named
        if kind in ("slice", "torch.Size") and isinstance(value, list):
            return slice(*value) if kind == "slice" else torch.Size(value)
        if kind == "ellipsis":
            return ...
        if isinstance(value, int | float | str) and not kind.startswith("torch."):
            return float(value) if kind.startswith("float") else value
        raise Skip(f"an argument of the type {kind[:60]} cannot be rebuilt")

    def _operand(self, key: str, fields: dict[str, Any]) -> Operand:
        recorded = tensor_of(key, fields)
        dtype = dtype_named(recorded.dtype)
        if dtype is None or dtype.is_complex:
            raise Skip(f"its dtype is {recorded.dtype[:60]}")
        stride, extent = fields.get("stride"), recorded.size
        if (
            isinstance(stride, list)
            and len(stride) == len(recorded.shape)
            and all(isinstance(each, int) and each >= 0 for each in stride)
        ):
            extent += sum(step * (size - 1) for step, size in zip(stride, recorded.shape, strict=True)) // 8
        else:
            stride = None
        self._room -= extent
        if self._room < 0:
            raise Skip("too large for this machine's memory")
        self._seed += 1
        if recorded.file:
            try:
                values = self._dump.load(recorded).to(dtype)
            except BadTensor as error:
                raise Skip(str(error)) from None
        elif recorded.size == 0 or (self._dump.is_ours and "Max" not in fields):  # the call does not read it
            values = torch.zeros(recorded.shape, dtype=dtype)
        elif "fusion_attention" in self.api and dtype in (torch.bool, torch.uint8) and len(recorded.shape) > 1:
            # Its kernels count on the pattern of the mask.
            self.are_drawn = True
            values = torch.ones(recorded.shape).triu(1).to(dtype)
        else:
            self.are_drawn = True
            statistics = [fields.get(name) for name in ("Max", "Min", "Mean", "Norm")]
            if statistics[0] is None or statistics[1] is None:
                raise Skip("the dump has neither values nor statistics of an input")
            numbers = [math.nan if each is None else float(each) for each in statistics]
            values = native.drawn(recorded.shape, torch.empty(0, dtype=dtype), numbers, self._seed)
        return Operand(values, fields.get("requires_grad") is True and dtype.is_floating_point, stride)
