"""Other values for a function's arguments, within what seems to be their domain."""

from collections.abc import Sequence
from typing import Any

import torch

from freebench._core.nests import leaves_of, map_tensors

SIZES = (1.0, 4.0, 0.25)
"""Relative to the given values. A leak through a maximum or a threshold shows only with some."""


def tensors_of(nest: object) -> list[torch.Tensor]:
    return [each.detach() for each in leaves_of(nest) if isinstance(each, torch.Tensor) and each.numel()]


def _floats(given: torch.Tensor, beside: Sequence[torch.Tensor], size: float, chance: torch.Generator) -> torch.Tensor:
    own = given.double().nan_to_num(0, 0, 0)
    near = [each.cpu().double().nan_to_num(0, 0, 0) for each in beside if each.is_floating_point()]
    typical = max(float(each.square().mean().sqrt()) for each in (own, *near)) or 1.0
    drawn = (torch.randn(given.shape, generator=chance, dtype=torch.float64) + 0.5) * typical * size
    known = own if own.any() else torch.cat([own.flatten(), *(each.flatten() for each in near)])
    if known.any() and (known.min() >= 0 or known.max() <= 0):
        drawn = drawn.abs() * known.sum().sign()
        if known.abs().max() <= 1:
            drawn = drawn.tanh()
    return drawn.clamp(torch.finfo(given.dtype).min, torch.finfo(given.dtype).max)


def _integers(given: torch.Tensor, beside: Sequence[torch.Tensor], chance: torch.Generator) -> torch.Tensor:
    """Only values that occur are known to be valid ids."""
    values = given.unique()
    if len(values) == 1:
        values = torch.cat([values, *(each.cpu().flatten() for each in beside if each.dtype == given.dtype)]).unique()
    if len(values) == 1:
        values = torch.cat([values, (values == 0).to(values.dtype)]).unique()
    places = torch.searchsorted(values.long(), given.long().contiguous())
    return values[(places + torch.randint(1, len(values), given.shape, generator=chance)) % len(values)]  # type: ignore[no-any-return]


def changed(nest: object, beside: object, size: float, chance: torch.Generator) -> Any:
    """The same shapes and layouts, with finite values."""

    def draw(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():
            return tensor
        given, near = tensor.detach().cpu(), tensors_of(beside)
        drawn = _floats(given, near, size, chance) if given.is_floating_point() else _integers(given, near, chance)
        return torch.empty_like(tensor).copy_(drawn).requires_grad_(tensor.requires_grad)

    return map_tensors(draw, nest, looks_into_objects=True)
