"""The ways in which a case differs from the given inputs. Those of values are made by the engine's mutations."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from freebench._core.nests import is_floating
from freebench._engine import native

from .case import EXPANDED, GRADIENT, LAYOUTS, Case
from .subject import Subject


@dataclass(frozen=True)
class Edit:
    family: str
    apply: Callable[[Case, float], Case | None]
    """Takes an amount above 0 and up to 1, and gives None if it would change nothing."""
    amount: float = 1.0
    rows: range | None = None
    """The only ones in which it changes values."""
    cost: float = 1.0
    """The most by which it may multiply a trial's time."""

    def on(self, case: Case) -> Case | None:
        made = self.apply(case, self.amount)
        if made is None or self.rows is None:
            return made
        part, tensors = slice(self.rows.start, self.rows.stop), list(made.tensors)
        for index in changed_indices(case, made):
            tensors[index] = case.tensors[index].clone()
            tensors[index][part] = made.tensors[index][part]
        where = f"row {part.start}" if len(self.rows) == 1 else f"rows {part.start} to {part.stop - 1}"
        return replace(made, tensors=tuple(tensors), words=(*made.words[:-1], f"{made.words[-1]}, but only in {where}"))


def changed_indices(before: Case, after: Case) -> list[int]:
    return [index for index, (old, new) in enumerate(zip(before.tensors, after.tensors, strict=True)) if old is not new]


def mutation(subject: Subject, reach: float, name: str, index: int, draw: int = 0) -> Edit:
    def apply(case: Case, amount: float) -> Case | None:
        given = subject.given.tensors[index]
        if case.tensors[index].shape != given.shape:
            return None
        if (made := native.mutate(name, case.tensors[index], given, reach, amount, draw)) is None:
            return None
        words = re.sub(r"\{}(\[.*?])?", lambda found: f"`{subject.names[index]}{found[1] or ''}`", made[1])
        return case.changed(words, {index: made[0]}, growth=reach**amount if name == "larger" else None)

    return Edit("edges of a batch", apply)


def likeness(subject: Subject, reach: float, index: int, other: int, sign: int) -> Edit:
    """As when a prediction meets its target."""

    def apply(case: Case, _amount: float) -> Case | None:
        own, wanted = case.tensors[index], sign * case.tensors[other]
        if own.shape != wanted.shape or not (gap := float((own.double() - wanted).square().sum())) > 0:
            return None
        made = native.climb(own, subject.given.tensors[index], reach, own.double() - wanted, 1, gap)
        if made is None or not made.allclose(wanted.to(made), 1e-6, 1e-12):
            return None
        words = f"`{subject.names[index]}` is {'equal to' if sign > 0 else 'the opposite of'} `{subject.names[other]}`"
        return case.changed(words, {index: wanted.to(own, copy=True)})

    return Edit("edges of a batch", apply)


def larger_weights(reach: float, path: str) -> Edit:
    def apply(case: Case, amount: float) -> Case:
        factor = float(f"{reach**amount:.3g}")
        words = f"the weights of {path or 'the model'} are {factor:g} times as large"
        return case.changed(words, weights=case.weights | {path: factor}, growth=factor)

    return Edit("larger weights", apply)


def stale_memory() -> Edit:
    words = "memory from `empty`, and that around the inputs, holds NaNs"
    return Edit("stale memory", lambda case, _: case.changed(words, is_stale=True))


def layout(subject: Subject, index: int, name: str) -> Edit:
    def apply(case: Case, _amount: float) -> Case | None:
        least_dims = 2 if name in ("padded", "transposed") else 1
        if index != GRADIENT and case.tensors[index].dim() < least_dims:
            return None
        what = "the gradient of the result" if index == GRADIENT else f"`{subject.names[index]}`"
        words = "is one value that is expanded, as from `sum`" if name == EXPANDED else LAYOUTS[name]
        return case.changed(f"{what} {words}", layouts=case.layouts | {index: name})

    return Edit("layouts", apply)


def frozen(subject: Subject, index: int) -> Edit:
    words = f"`{subject.names[index]}` requires no gradient"
    return Edit("frozen inputs", lambda case, _: case.changed(words, frozen=case.frozen | {index}))


def in_float32() -> Edit:
    def apply(case: Case, _amount: float) -> Case | None:
        wider = {i: each.float() for i, each in enumerate(case.tensors) if is_floating(each) and each.itemsize == 2}
        return case.changed("the 16-bit inputs are float32", wider) if wider else None

    return Edit("dtypes", apply)


def is_offsets(tensor: torch.Tensor) -> bool:
    is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
    return is_integer and tensor.dim() == 1 and len(tensor) > 1 and bool((tensor.diff() >= 0).all() & (tensor[-1] > 1))


def resizing(subject: Subject, axes: tuple[tuple[int, int], ...], old: int, new: int) -> Edit:
    """`axes` are pairs of an input's index and one of its dimensions. Larger ones repeat their values."""

    def apply(case: Case, _amount: float) -> Case:
        tensors = dict(enumerate(case.tensors))
        for index, dim in axes:
            places = torch.arange(new, device=tensors[index].device)
            tensors[index] = tensors[index].index_select(dim, (places + places // old) % old)
        for index, each in tensors.items():  # they may count or point along that dimension
            if each.is_floating_point() or each.is_complex() or each.dtype == torch.bool or not each.numel():
                continue
            if is_offsets(each) and each[-1] == old:
                tensors[index] = each.clamp(max=new).where(each != old, new)
            elif new <= (largest := int(each.max())) <= old:
                tensors[index] = each.clamp(max=new - (largest < old))
        names = dict.fromkeys(index for index, _ in axes)
        words = ", and ".join(f"`{subject.names[each]}` has the shape {list(tensors[each].shape)}" for each in names)
        return case.changed(words, tensors)

    return Edit("sizes", apply, cost=max(1, new / old) ** min(len(axes), 2))
