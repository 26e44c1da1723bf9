"""What the engine asks of opaque code. See Note [Opaque calls] in intercept/opaque.h."""

import os
import pathlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch

from freebench._engine import native

Frame = tuple[str, int, str]
"""A file, a line and a function."""
Symptom = Literal["", "overflows", "underflows", "accumulates", "cancels"]
WIDE = {32: torch.float32, 64: torch.float64}


@dataclass(frozen=True)
class Explanation:
    source: native.Source | None = None
    evidence: str = ""
    symptom: Symptom = ""
    has_script: bool = False


Explain = Callable[[pathlib.Path | None, int], Explanation]
"""It gets where to write a script, and how many bytes that may take with its data."""


class Code(Protocol):
    def run(self, tensors: list[torch.Tensor], bits: int) -> Sequence[torch.Tensor] | str:
        """Unless `bits` is 0, all arithmetic is to have as many. A text is the reason why it cannot run."""

    def study(self, tensors: list[torch.Tensor], result: int, came_in: float) -> Explain | None: ...


def source_at(frames: Sequence[Frame], module: str | None = None) -> native.Source:
    """`frames` are outermost first."""
    return native.Source([(os.fsencode(file), line, function) for file, line, function in frames], module)
