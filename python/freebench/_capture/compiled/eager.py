"""Runs the statements of a kept graph, operator by operator."""

import math
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from freebench._engine import native

from .graphs import Statement

IMPORTS = "import math\nimport operator\n\nimport torch\n\naten, prims = torch.ops.aten, torch.ops.prims\n"


class _Prims:
    """Each in the ATen operators that it stands for."""

    def __getattr__(self, name: str) -> SimpleNamespace:
        op = getattr(torch.ops.prims, name).default
        return SimpleNamespace(default=getattr(op, "impl_aten", op))


class Draws:
    """The numbers that inductor's code for the CPU is about to draw. It keeps them, and leaves torch's generator be."""

    def __init__(self, uses_own_generator: bool = True) -> None:
        self._generator = torch.default_generator.clone_state() if uses_own_generator else None
        self.drawn: list[torch.Tensor] = []

    def _kept(self, values: torch.Tensor) -> torch.Tensor:
        self.drawn.append(values)
        return values

    def inductor_seeds(self, count: int, _device: torch.device) -> torch.Tensor:
        limits = torch.iinfo(torch.int64)
        return self._kept(torch.randint(limits.min, limits.max, [count], generator=self._generator))

    def inductor_lookup_seed(self, seeds: torch.Tensor, index: int) -> torch.Tensor:
        return self._kept(seeds[index])

    def inductor_random(self, size: list[int], seed: torch.Tensor, mode: str, **_: object) -> torch.Tensor:
        return self._kept(native.compiled_random(int(seed) & 0xFFFFFFFF, math.prod(size), mode == "randn").view(size))


def source_of(statements: Sequence[Statement], inputs: Sequence[str], outputs: Sequence[str], marks: bool) -> str:
    """A function `graph`. With `marks` it calls `at` with the number of each statement, and frees what is used up."""
    last_use = {name: index for index, each in enumerate(statements) for name in each.uses if name not in outputs}
    lines = [f"def graph({', '.join([*inputs, 'dtype=lambda own: own', *['draws=None', 'at=None'] * marks])}):"]
    for index, each in enumerate(statements):
        dead = [name for name in each.uses if last_use.get(name) == index]
        lines += [f"at({index})"] * marks + [f"{each.name} = {each.expression}"]
        lines += [f"del {', '.join(dead)}"] * bool(marks and dead)
    return "\n    ".join([*lines, f"return [{', '.join(outputs)}]"]) + "\n"


def function_of(source: str, prims: object = _Prims()) -> Callable[..., list[Any]]:
    names: dict[str, Any] = {"math": math, "operator": operator, "torch": torch, "aten": torch.ops.aten, "prims": prims}
    exec(compile(source, "<frozen freebench graph>", "exec"), names)
    graph: Callable[..., list[Any]] = names["graph"]
    return graph


def widening(wide: torch.dtype) -> Callable[[torch.dtype], torch.dtype]:
    return lambda own: wide if 1 < own.itemsize < wide.itemsize else own
