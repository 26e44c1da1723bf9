"""The inputs of one trial, and how they lie in memory."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from freebench._core.patches import patched
from freebench._engine import native

LAYOUTS = {
    "padded": "has gaps between its rows",
    "transposed": "is a transposed view",
    "strided": "is every second value of a larger tensor",
    "offset": "begins one value into its storage",
}
EXPANDED = "expanded"
"""The layout of the gradient that `sum` sends."""
GRADIENT = -1
"""Stands for the gradients of the results, among the inputs' indices."""
_LEAST_MARGIN = 4096


@dataclass(frozen=True)
class Case:
    tensors: tuple[torch.Tensor, ...]
    words: tuple[str, ...] = ()
    layouts: dict[int, str] = field(default_factory=dict)
    is_stale: bool = False
    """Whether memory that nobody has written holds NaNs."""
    frozen: frozenset[int] = frozenset()
    weights: dict[str, float] = field(default_factory=dict)
    """Factors for the parameters of some modules."""
    growth: float | None = None
    """The factor, if the last change was only that."""

    def changed(self, words: str, tensors: dict[int, torch.Tensor] | None = None, **fields: Any) -> "Case":
        fields.setdefault("growth", None)
        all_tensors = tuple((tensors or {}).get(index, each) for index, each in enumerate(self.tensors))
        return replace(self, tensors=all_tensors, words=(*self.words, words), **fields)

    @property
    def plain(self) -> "Case":
        """With the same values."""
        return replace(
            self, is_stale=False, layouts={key: each for key, each in self.layouts.items() if each == EXPANDED}
        )

    @property
    def change(self) -> str:
        return "; ".join(self.words) or "the inputs are as given"


def _strides(tensor: torch.Tensor, layout: str | None) -> list[int]:
    if layout is None:
        return list(torch.empty_like(tensor, device="meta").stride())
    order, strides, step = list(reversed(range(tensor.dim()))), [0] * tensor.dim(), 2 if layout == "strided" else 1
    if layout == "transposed":
        order[:2] = order[1::-1]
    for dim in order:
        strides[dim], step = step, step * (tensor.shape[dim] + 3 * (layout == "padded" and dim == order[0]))
    return strides


class Memory:
    """Gives each tensor a margin after its end, so that a kernel which goes too far is seen and does no harm."""

    def __init__(self, is_stale: bool) -> None:
        self._is_stale = is_stale
        self._margins: list[tuple[str, torch.Tensor]] = []

    def _filling(self, like: torch.Tensor) -> float:
        """Not zero, which is what a kernel is most likely to store."""
        return torch.nan if self._is_stale and like.is_floating_point() else like.is_floating_point() * 0.125

    def _made(self, name: str, like: torch.Tensor, strides: list[int], offset: int, values: bool) -> torch.Tensor:
        end = offset + 1 + sum((size - 1) * stride for size, stride in zip(like.shape, strides, strict=True))
        made: list[torch.Tensor] = []

        def make() -> None:
            whole = torch.full(
                [end + max(end, _LEAST_MARGIN)], self._filling(like), dtype=like.dtype, device=like.device
            )
            made.append(whole.new_zeros(0).set_(whole.untyped_storage(), offset, like.shape, strides))
            if values:
                made[0].copy_(like.detach())
            elif not self._is_stale:
                made[0].zero_()
            self._margins.append((name, whole[end:]))

        native.run_unseen(make)
        return made[0].requires_grad_(like.requires_grad)

    def placed(self, name: str, tensor: torch.Tensor, layout: str | None) -> torch.Tensor:
        if layout == EXPANDED:
            return tensor.flatten()[:1].reshape([1] * tensor.dim()).expand_as(tensor)
        if not tensor.numel() or tensor.layout != torch.strided or type(tensor) is not torch.Tensor:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return self._made(name, tensor, _strides(tensor, layout), int(layout == "offset"), values=True)

    def _allocate(self, original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        made = original(*args, **kwargs)
        is_plain = type(made) is torch.Tensor and made.layout == torch.strided and not made.is_meta
        if not is_plain or not made.numel() or not made.is_floating_point() or made.itemsize < 2 or "out" in kwargs:
            return made
        return self._made("a tensor from `empty`", made, list(made.stride()), 0, values=False)

    @contextmanager
    def allocating(self) -> Iterator[None]:
        """What the program takes from `empty` comes from here too."""
        with ExitStack() as stack:
            for owner, name in (
                (torch, "empty"),
                (torch, "empty_like"),
                (torch, "empty_strided"),
                (torch.Tensor, "new_empty"),
            ):
                stack.enter_context(patched(owner, name, self._allocate))
            yield

    def overrun(self) -> str | None:
        """The name of a tensor beyond whose end something was written."""
        for name, margin in self._margins:
            if not margin.isclose(torch.full_like(margin, self._filling(margin)), 0, 0, equal_nan=True).all():
                return name
        return None
