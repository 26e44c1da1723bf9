"""Compares what two traced steps were given by `keep`."""

import math
from typing import Any

import numpy
from numpy.typing import NDArray

from freebench._core.traces import Entry, joined

from .modules import distinct
from .sketches import Gap, Limits, Whole, one_holds_the_other
from .tokens import TokenGap


def _tokens(pieces: list[Entry], kind: str) -> NDArray[Any]:
    return numpy.array([each for piece in pieces for each in piece["tokens"][kind]], dtype=float)


def _by_token(first: list[Entry], second: list[Entry], limits: Limits) -> tuple[Gap, TokenGap]:
    """Their order may differ, as that of a sampler which goes token by token through a batch does."""
    wide, real = ([_tokens(side, kind) for side in (first, second)] for kind in ("wide", "real"))
    size = float(numpy.linalg.norm(numpy.nan_to_num(wide[0], neginf=0))) or 1

    def less_first(both: list[NDArray[Any]], order: NDArray[Any]) -> NDArray[Any]:
        with numpy.errstate(invalid="ignore"):
            return numpy.where(both[1][order] == both[0], 0, both[1][order] - both[0])

    def distance(differences: NDArray[Any]) -> float:
        return float(numpy.nan_to_num(numpy.linalg.norm(differences), nan=math.inf, posinf=math.inf)) / size

    orders = numpy.arange(len(wide[0])), wide[1].argsort()[wide[0].argsort().argsort()]
    order = next((each for each in orders if distance(less_first(wide, each)) <= limits.mismatch), orders[0])
    of_programs, of_twins = less_first(real, order), less_first(wide, order)
    apart = distance(of_twins)
    return Gap(distance(of_programs), apart, not of_programs.any(), apart > limits.mismatch), TokenGap.of(
        of_programs, of_twins
    )


def _as_sets(first: list[Entry], second: list[Entry], limits: Limits) -> Gap:
    """Where the positions are not known, only a difference of the norms can be stated."""
    ours, theirs = (joined([each["values"] for each in side]) for side in (first, second))
    norms = [math.sqrt(each["squares"]) for each in (ours, theirs)]
    apart = abs(norms[1] - norms[0]) / (max(norms) or 1)
    own_error = math.sqrt(sum(each["sketch"]["error"]["squares"] for each in first + second)) / (max(norms) or 1)
    is_mismatch = apart > limits.mismatch or (limits.mismatch < 1e-6 and not one_holds_the_other(ours, theirs))
    return Gap(max(apart, own_error), apart, False, is_mismatch)


def compare_kept(first: list[Entry], second: list[Entry], limits: Limits) -> tuple[Gap, TokenGap | None]:
    """Ranks may hold copies of a result, parts of it, or terms of its sum or its mean."""
    sides = [distinct(side, "values") for side in (first, second)]
    counts = [sum(each["count"] for each in side) for side in sides]
    if counts[0] == counts[1] > 0 and all("tokens" in each for side in sides for each in side):
        return _by_token(sides[0], sides[1], limits)
    gaps = []
    if len({each["count"] for side in sides for each in side}) == 1:
        sums = [Whole.of([each["sketch"] for each in side], by_position=True) for side in sides]
        means = [whole.scaled(1 / len(side)) for whole, side in zip(sums, sides, strict=True)]
        gaps = [Gap.between(each[0], each[1], limits) for each in (sums, means)]
    if not gaps or (len(sides[0]) + len(sides[1]) > 2 and counts[0] == counts[1]):
        gaps.append(_as_sets(sides[0], sides[1], limits))
    return min(gaps, key=lambda each: (each.is_mismatch, each.of_twins)), None
