"""What the engine asks of opaque code. See Note [Opaque calls] in intercept/opaque.h."""

import math
import os
import pathlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch

from freebench._engine import native

from .ranks import current_rank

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


class Deadline:
    """For the explanations of one step. In a job the other ranks wait, and NCCL ends it after ten minutes of that."""

    SECONDS_IN_JOB = 60.0

    def __init__(self) -> None:
        self._start = self._last_use = -math.inf

    def seconds_left(self) -> float:
        if current_rank() is None:
            return 600
        return self._start + self.SECONDS_IN_JOB - time.monotonic()

    def bounding(self, explain: Explain) -> Explain:
        """It begins a new period if no explanation has been at work for as long as one lasts."""

        def within_deadline(script: pathlib.Path | None, room: int) -> Explanation:
            if time.monotonic() - self._last_use > self.SECONDS_IN_JOB:
                self._start = time.monotonic()
            try:
                self.check()
                return explain(script, room)
            except TimeoutError:
                return Explanation(evidence="There was no time to look for the line within it.")
            finally:
                self._last_use = time.monotonic()

        return within_deadline

    def check(self) -> None:
        if self.seconds_left() <= 0:
            raise TimeoutError


deadline = Deadline()


class Code(Protocol):
    def run(self, tensors: list[torch.Tensor], bits: int) -> Sequence[torch.Tensor] | str:
        """Unless `bits` is 0, all arithmetic is to have as many. A text is the reason why it cannot run."""

    def study(self, tensors: list[torch.Tensor], result: int, came_in: float) -> Explain | None: ...


def source_at(frames: Sequence[Frame], module: str | None = None) -> native.Source:
    """`frames` are outermost first."""
    return native.Source([(os.fsencode(file), line, function) for file, line, function in frames], module)
