"""What the engine asks of opaque code. See Note [Opaque calls] in intercept/opaque.h."""

import collections
import os
import pathlib
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

import torch

from .._engine import native
from .._watch.interrupts import is_interrupt

Frame = tuple[str, int, str]
"""A file, a line and a function."""
Symptom = Literal["", "overflows", "underflows", "accumulates", "cancels"]
WIDE = {32: torch.float32, 64: torch.float64}

unseen: collections.Counter[str] = collections.Counter()
"""What could not be shown to the engine, by its reason, in this process so far."""
warn: Callable[[str], None] = warnings.warn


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


@contextmanager
def counting_failure(what: str) -> Iterator[None]:
    """The program goes on if the block fails."""
    try:
        yield
    except Exception as error:
        if is_interrupt(error, sys.exc_info()[2]):
            raise
        reason = f"{what} that freebench failed on"
        unseen[reason] += 1
        if unseen[reason] == 1:
            warn(f"could not check one of the {what} ({traceback.format_exception_only(error)[0].strip()[:300]})")
