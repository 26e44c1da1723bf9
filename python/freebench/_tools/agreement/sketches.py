"""Puts the sketches of shards together, and holds two of them against each other. See Note [Sketches]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from freebench._core.traces import Entry
from freebench._engine import native

BLOCKS = 8
_SUMMING_ERROR = 1e-11
_NEXT_TO_NOTHING = 1e-3
_BY_CHANCE = 2
"""So many of a fingerprint's values may lie on the other side of a rounding."""


class Limits(NamedTuple):
    mismatch: float
    """The relative distance within which the twins of one computation lie."""
    noise: float
    """The share of the programs' own error that the twins' rounding may leave."""
    rounding: float
    """The relative distance that rounding explains where the twins could not follow."""


@dataclass
class Whole:
    """The sum of some sketches."""

    wide: NDArray[Any]
    error: NDArray[Any]
    norm: float
    own_error: float
    not_finite: int
    bits: int

    @staticmethod
    def of(sketches: Sequence[Entry], by_position: bool) -> "Whole":
        def total(entries: list[Entry]) -> NDArray[Any]:
            """Its squares sum to about those of the tensor."""
            rows = [each["by_rows"] + each["by_columns"] if by_position else each["by_key"] for each in entries]
            sums: NDArray[Any] = numpy.array(rows, dtype=float).reshape(-1, BLOCKS * (1 + by_position)).sum(0)
            sums /= math.sqrt(1 + by_position)
            return sums

        errors = [each["error"] for each in sketches if "error" in each]
        norm, own_error = (math.sqrt(sum(each["squares"] for each in some)) for some in (sketches, errors))
        counts = sum(each["not_finite"] for each in sketches), sum(each["bits"] for each in sketches) % 2**64
        return Whole(total(list(sketches)), total(errors), norm, own_error, *counts)

    def scaled(self, factor: float) -> "Whole":
        return Whole(
            self.wide * factor, self.error * factor, self.norm * factor, self.own_error * factor, self.not_finite, 0
        )

    def is_exactly(self, other: "Whole") -> bool:
        return bool(numpy.linalg.norm(self.wide - other.wide) <= _SUMMING_ERROR * max(self.norm, other.norm))


@dataclass
class Gap:
    of_programs: float
    of_twins: float
    """Relative, like the first; 0 if it is within the twins' own rounding."""
    is_identical: bool
    is_mismatch: bool
    factor: float | None = None
    """By which the second is a multiple of the first, if it is one."""

    @staticmethod
    def between(first: Whole, second: Whole, limits: Limits, usual_norm: float = 0) -> "Gap":
        """One that is zero but for rounding is judged by the norm that is usual for its size, and by its own error."""
        if first.not_finite != second.not_finite:
            return Gap(math.inf, math.inf, False, True)
        size = max(first.norm or second.norm, _NEXT_TO_NOTHING * usual_norm) or 1
        apart = float(numpy.linalg.norm(second.wide - first.wide))
        of_twins = 0 if apart <= limits.noise * max(first.own_error, second.own_error) else apart / size
        is_identical = (first.bits == second.bits and first.bits != 0) or first.norm == second.norm == 0
        of_programs = (
            0 if is_identical else float(numpy.linalg.norm(second.wide + second.error - first.wide - first.error))
        )
        gap = Gap(of_programs / size, of_twins, is_identical, of_twins > limits.mismatch)
        if gap.is_mismatch and numpy.count_nonzero(first.wide) > 1:
            factor = float(first.wide @ second.wide / (first.wide @ first.wide))
            rest = numpy.linalg.norm(second.wide - factor * first.wide)
            gap.factor = (
                factor if rest <= limits.mismatch * numpy.linalg.norm(first.wide) * max(abs(factor), 1) else None
            )
        if gap.factor is not None:  # then the distances need not be estimated
            gap.of_programs *= abs(gap.factor - 1) / gap.of_twins
            gap.of_twins = abs(gap.factor - 1)
        return gap


def lacking(first: Entry, second: Entry) -> tuple[int, int, int]:
    """Of the hashes that both fingerprints would hold: how many only the first has, only the second, and both."""
    lists = first["least"], second["least"]
    bound = min((each[-1] for each in lists if len(each) == native.FINGERPRINT_SIZE), default=math.inf)
    ours, theirs = ({each for each in some if each <= bound} for some in lists)
    return len(ours - theirs), len(theirs - ours), len(ours & theirs)


def may_hold_the_other(first: Entry, second: Entry) -> bool:
    """One run may compute more, such as the last position of a sequence, or padding."""
    ours, theirs, shared = lacking(first, second)
    return min(ours, theirs) <= min(_BY_CHANCE, shared // 8)


def one_holds_the_other(first: Entry, second: Entry) -> bool:
    return may_hold_the_other(first, second) and lacking(first, second)[2] > 0
