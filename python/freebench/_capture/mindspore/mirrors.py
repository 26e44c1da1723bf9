"""Copies between MindSpore's tensors and torch's, through NumPy."""

import weakref
from dataclasses import dataclass
from typing import Any

import mindspore
import torch

from freebench._core.nests import items_in
from freebench._engine import native

WIDE = {32: mindspore.float32, 64: mindspore.float64}
FLOATING = (mindspore.float16, mindspore.bfloat16, *WIDE.values())


def tensors_in(value: object) -> list[Any]:
    return [each for each in items_in(value) if isinstance(each, mindspore.Tensor)]


def is_floating(value: Any) -> bool:
    return isinstance(value, mindspore.Tensor) and value.dtype in FLOATING


def copy_of(tensor: Any) -> torch.Tensor:
    def copy() -> torch.Tensor:
        if tensor.dtype != mindspore.bfloat16:
            return torch.from_numpy(tensor.asnumpy().copy())
        with mindspore._no_grad():  # NumPy has no bfloat16
            return torch.from_numpy(tensor.float().asnumpy().copy()).bfloat16()

    return native.run_unseen(copy)  # type: ignore[no-any-return]


def from_torch(tensor: torch.Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:
        return mindspore.Tensor(tensor.detach().float().numpy(), mindspore.bfloat16)
    return mindspore.Tensor(tensor.detach().numpy().copy())


def have_same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    def compare() -> bool:
        return torch.equal(*(each.reshape(-1).view(torch.uint8) for each in (a, b)))

    return a.shape == b.shape and a.dtype == b.dtype and native.run_unseen(compare)


def mirror_of(tensor: Any) -> torch.Tensor:
    """The same copy for as long as the tensor lives and keeps its values, since a twin belongs to that copy."""
    copy, known = copy_of(tensor), _mirrors.get(id(tensor))
    return known.copy if known is not None and have_same_bits(known.copy, copy) else bind(tensor, copy)


@dataclass(frozen=True)
class _Mirror:
    alive: weakref.ref[Any]
    copy: torch.Tensor
    wide: Any
    """Under handler "fix": the tensor before it was rounded, within MindSpore's graph."""


_mirrors: dict[int, _Mirror] = {}
"""By the id of MindSpore's tensor."""


def bind(tensor: Any, copy: torch.Tensor, wide: Any = None) -> torch.Tensor:
    key = id(tensor)
    _mirrors[key] = _Mirror(weakref.ref(tensor, lambda _: _mirrors.pop(key, None)), copy, wide)
    return copy


def forget_all() -> None:
    _mirrors.clear()


def widened(tensor: Any, bits: int) -> Any:
    known = _mirrors.get(id(tensor))
    source = tensor if known is None or known.wide is None else known.wide
    return source if source.dtype == WIDE[bits] else source.astype(WIDE[bits])
