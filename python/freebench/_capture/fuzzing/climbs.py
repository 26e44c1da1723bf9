"""Moves the inputs along the gradient of one call's result: up, down, or to zero."""

import collections
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from freebench._core.markers import users_lines
from freebench._core.nests import is_floating
from freebench._engine import native

from .case import Case
from .edits import Edit
from .subject import Subject

_STEP = 0.25
"""Of the way to the domain's bounds. Its corners are no batch that anybody meets."""
_STEPS_TO_ZERO = 3
_NEAR_ZERO = 1e-3
"""Of the value at first. Chance brings no value nearer than this, short of the zeros that the mutations try."""
AIMS = ("largest", "least", "nearest to zero")


class Target(NamedTuple):
    file: str
    line: int
    function: str
    ordinal: int


@dataclass
class _Reached(BaseException):
    result: torch.Tensor


class _Calls(TorchFunctionMode):
    """Lists the calls with a differentiable result, and stops the program at the wanted one."""

    def __init__(self, wanted: Target | None) -> None:
        super().__init__()
        self._wanted, self._counts = wanted, collections.Counter[tuple[str, int, str]]()
        self.targets: list[Target] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if is_floating(result) and result.grad_fn is not None and result._base is None and result.numel():
            site = (*[*users_lines(), ("", 0)][0], getattr(func, "__name__", "a call").strip("_"))
            self.targets.append(Target(*site, self._counts[site]))
            self._counts[site] += 1
            if self.targets[-1] == self._wanted:
                raise _Reached(result)
        return result


def _with_gradients(case: Case) -> list[torch.Tensor]:
    return [each.clone().requires_grad_(is_floating(each)) for each in case.tensors]


def targets_of(subject: Subject) -> list[Target]:
    """The first call of each operator at each line. A function that cannot be differentiated so has none."""
    if not any(map(is_floating, subject.given.tensors)):
        return []
    tensors = _with_gradients(subject.given)
    try:
        with subject.trying(subject.given), torch.enable_grad(), _Calls(None) as calls:
            subject.call(*subject.nest(tensors))
    except RuntimeError:
        return []
    return [each for each in calls.targets if each.ordinal == 0]


def _slopes(subject: Subject, case: Case, target: Target, aim: str) -> tuple[float, dict[int, torch.Tensor]]:
    """The value that is to move, and its gradient by each input."""
    tensors = _with_gradients(case)
    leaves = {index: each for index, each in enumerate(tensors) if each.requires_grad}
    with subject.trying(case), torch.enable_grad():
        try:
            with _Calls(target):
                subject.call(*subject.nest(tensors))
        except _Reached as reached:
            values = reached.result.flatten()
            keys = {"largest": -values, "least": values}.get(aim, values.abs().where(values != 0, torch.inf))
            value = values[keys.detach().nan_to_num(torch.inf, torch.inf, torch.inf).argmin()]
            slopes = torch.autograd.grad(-value if aim == "least" else value, list(leaves.values()), allow_unused=True)
            return value.item(), {index: each for index, each in zip(leaves, slopes, strict=True) if each is not None}
    return 0, {}


def climb(subject: Subject, reach: float, target: Target, aim: str) -> Edit:
    def apply(case: Case, amount: float) -> Case | None:
        now, moved, is_to_zero = case, dict[int, torch.Tensor](), aim == AIMS[-1]
        values: list[float] = []
        for _ in range(_STEPS_TO_ZERO if is_to_zero else 1):
            value, slopes = _slopes(subject, now, target, aim)
            values.append(abs(value))
            if values[1:] and values[-1] < _NEAR_ZERO * values[0]:
                break
            for index, slope in slopes.items():
                given, height = subject.given.tensors[index], value if is_to_zero else None
                made = native.climb(now.tensors[index], given, reach, slope, _STEP * amount, height)
                if made is not None and not made.equal(now.tensors[index]):
                    moved[index] = made
                    if is_to_zero:
                        break
            now = case.changed("", moved)
        what = " and ".join(f"`{subject.names[index]}`" for index in moved)
        result = f"`{target.function}` at {os.path.basename(target.file)}:{target.line}"
        goal = {"largest": f"raise the largest value of {result}", "least": f"lower the least value of {result}"}
        words = f"values of {what} have moved so as to {goal.get(aim, f'bring a value of {result} to zero')}"
        return case.changed(words, moved) if moved else None

    return Edit("climbs", apply)
