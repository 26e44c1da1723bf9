"""Writes the plain scripts that show a fault without freebench, and the data that lies beside them."""

import math
import pathlib
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch


def literal(value: Any, special: Callable[[Any], str | None] = lambda _: None) -> str:
    """Source text for an argument. `special` is asked first, at each depth. Raises TypeError for what has none."""
    if (text := special(value)) is not None:
        return text
    if isinstance(value, list | tuple):
        items = ", ".join(literal(each, special) for each in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or isinstance(
        value, int | float | complex | str | torch.dtype | torch.layout | torch.memory_format
    ):
        return repr(value)
    raise TypeError(type(value).__name__)


def distinct(tensor: torch.Tensor) -> torch.Tensor:
    """Without what an expanded dimension repeats."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _own_stretch(value: torch.Tensor) -> torch.Tensor:
    """The storage that it spans, with zeros between its own values."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    stretch = torch.zeros(span * bool(value.numel()), dtype=value.dtype, device="cpu")
    distinct(stretch.as_strided(value.shape, value.stride())).copy_(distinct(value.detach()))
    return stretch


def packed(values: dict[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The `data` to store, and for each value an expression that restores it from there."""
    tensors = {name: _own_stretch(each) for name, each in values.items() if torch.is_tensor(each)}
    return tensors, {
        name: f"data[{name!r}].to({str(each.device)!r}).as_strided({list(each.shape)}, {list(each.stride())})"
        if name in tensors
        else literal(each)
        for name, each in values.items()
    }


def write_script(script: pathlib.Path, text: str, data: dict[str, torch.Tensor], room: int) -> bool:
    """Returns whether the two fit."""
    if sum(each.nbytes for each in data.values()) > room:
        return False
    content = safetensors.torch.save(data)
    if len(content) + len(text.encode()) > room:
        return False
    script.parent.mkdir(parents=True, exist_ok=True)
    script.with_suffix(".safetensors").write_bytes(content)
    script.write_text(text, "utf-8")
    return True
