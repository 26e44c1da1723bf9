"""Matches the parameters of two traced steps, however each run has named and cut them."""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import numpy

from freebench._core.traces import Entry

from .sketches import BLOCKS, Gap, Limits, Whole

_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
Shards = list[list[Entry]]
"""For each shard, its copies on several ranks."""


def plain_name(name: str) -> str:
    return ".".join(each for each in name.split(".") if each not in _WRAPPERS)


def _values_of(piece: Entry) -> Hashable:
    return piece["weight"]["bits"], tuple(piece["offsets"]), tuple(piece.get("term", ()))


def _rounded_gradient(piece: Entry) -> Hashable:
    return tuple(f"{each:.7g}" for each in piece.get("gradient", {}).get("by_key", ()))


def _readings(pieces: list[Entry]) -> Iterator[Shards]:
    """Equal pieces are copies; unless a weight is the same number throughout, and was cut by hand."""
    keys: tuple[Callable[[Entry], Hashable], ...] = (lambda _: None, _rounded_gradient, lambda each: each["rank"])
    for key in keys:
        shards: dict[Hashable, list[Entry]] = collections.defaultdict(list)
        seen: collections.Counter[Hashable] = collections.Counter()
        for each in pieces:  # those of one rank are never copies of each other
            seen[place := (each["rank"], _values_of(each), key(each))] += 1
            shards[place[1:], seen[place]].append(each)
        yield list(shards.values())


def _weights(shards: Shards, by_position: bool = False) -> Whole:
    return Whole.of([each[0]["weight"] for each in shards if not any(each[0].get("term", ()))], by_position)


@dataclass
class Pair:
    """One parameter in both runs; or all that have no counterpart by themselves, together."""

    sides: tuple[Shards, Shards]
    names: tuple[str, str]
    gaps: dict[str, Gap] = field(default_factory=dict)
    patterns: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(first: list[Entry], second: list[Entry], name: str = "") -> "Pair | None":
        """None unless both have the same weights."""
        for sides in itertools.product(_readings(first), _readings(second)) if first and second else ():
            ours, theirs = map(_weights, sides)
            counts = [
                sum(math.prod(each[0]["sizes"]) for each in some if not any(each[0].get("term", ()))) for some in sides
            ]
            if ours.bits == theirs.bits and (name or counts[0] == counts[1] or ours.bits != 0):
                return Pair(sides, (name or first[0]["name"], name or second[0]["name"]))
        return None

    @property
    def count(self) -> int:
        return sum(math.prod(each[0]["sizes"]) for each in self.sides[0])

    def has(self, what: str) -> tuple[bool, ...]:
        return tuple(any(what in each for copies in side for each in copies) for side in self.sides)

    def whole(self, side: int, what: str, copy: int = 0) -> Whole:
        pieces = [copies[min(copy, len(copies) - 1)] for copies in self.sides[side]]
        summed = [each for each in pieces if what == "gradient" or not any(each.get("term", ()))]
        return Whole.of([each[what] for each in summed if what in each], self._has_positions)

    def __post_init__(self) -> None:
        is_one_tensor = len({tuple(each[0]["whole"]) for side in self.sides for each in side}) == 1
        is_whole = is_one_tensor and all(
            len({(tuple(each[0]["offsets"]), tuple(each[0].get("term", ()))) for each in side}) == len(side)
            for side in self.sides
        )
        self._has_positions = is_whole and _weights(self.sides[0], True).is_exactly(_weights(self.sides[1], True))

    def compare(self, what: str, limits: Limits, usual_size: float) -> None:
        """Every rank's copy counts."""
        copies = [range(max(map(len, side))) for side in self.sides]
        choices = [(each, 0) for each in copies[0]] + [(0, each) for each in copies[1][1:]]
        usual = usual_size * math.sqrt(self.count)
        gaps = [Gap.between(self.whole(0, what, a), self.whole(1, what, b), limits, usual) for a, b in choices]
        gap = self.gaps[what] = max(gaps, key=lambda each: (each.of_twins, each.of_programs))
        gap.is_identical = all(each.is_identical for each in gaps)
        if gap.is_mismatch:
            self.patterns[what] = self._unequal_copies(what, limits, usual) or self._one_shard(what, limits)

    def _unequal_copies(self, what: str, limits: Limits, usual: float) -> str:
        for run, side in zip(("first", "second"), self.sides, strict=True):
            for first, *others in side:
                sketches = [Whole.of([each[what]] if what in each else [], False) for each in (first, *others)]
                for other, sketch in zip(others, sketches[1:], strict=True):
                    if Gap.between(sketches[0], sketch, limits, usual).is_mismatch:
                        ranks = f"ranks {first['rank']} and {other['rank']}"
                        return f"In the {run} run, {ranks} hold the same weight but not the same {what}."
        return ""

    def _one_shard(self, what: str, limits: Limits) -> str:
        first, second = self.whole(0, what), self.whole(1, what)
        differs = (numpy.abs(second.wide - first.wide) > limits.mismatch * first.norm).reshape(-1, BLOCKS)
        for run, side in zip(("first", "second"), self.sides, strict=True):
            holding = [each[0] for each in side if self._has_positions and side[1:] and _covers(each[0], differs)]
            if len(holding) == 1:
                return f"Only the shard of rank {holding[0]['rank']} of the {run} run differs."
        return ""


def _covers(piece: Entry, differs: numpy.ndarray) -> bool:
    """Whether all blocks of rows and of columns that differ lie within it."""
    for dim, blocks in zip(range(min(2, len(piece["whole"]))), differs, strict=False):
        start, size, whole = (piece[key][dim] for key in ("offsets", "sizes", "whole"))
        if any(
            each and not start * BLOCKS // whole <= block <= ((start + size) * BLOCKS - 1) // whole
            for block, each in enumerate(blocks)
        ):
            return False
    return True


def _by_name(ranks: list[Entry]) -> dict[str, list[Entry]]:
    pieces = collections.defaultdict(list)
    for rank in ranks:
        for each in rank["parameters"]:
            pieces[plain_name(each["name"])].append(each | {"rank": rank["rank"]})
    return pieces


def match(first: list[Entry], second: list[Entry]) -> tuple[list[Pair], list[str]]:
    """By name, then by values, and the rest together. Also returns the names of weights that one run lacks."""
    ours, theirs = _by_name(first), _by_name(second)
    pairs = []
    for name in [each for each in ours if each and each in theirs]:
        if pair := Pair.of(ours[name], theirs[name]):
            pairs.append(pair)
            del ours[name], theirs[name]
    left = [[each for some in side.values() for each in some] for side in (ours, theirs)]
    by_values: dict[int, tuple[list[Entry], list[Entry]]] = collections.defaultdict(lambda: ([], []))
    for side, pieces in enumerate(left):
        for each in pieces:
            by_values[each["weight"]["bits"]][side].append(each)
    paired = {each[0]["weight"]["bits"] for pair in pairs for side in pair.sides for each in side}
    for bits, sides in by_values.items():
        is_constant = sum(map(bool, (sides[0] or sides[1])[0]["weight"]["by_key"])) <= 1
        if not is_constant and (pair := Pair.of(*sides)):
            pairs.append(pair)
        elif is_constant or bits not in paired:  # one that is has been tied to another, on another stage
            continue
        left = [[each for each in pieces if each["weight"]["bits"] != bits] for pieces in left]
    if rest := Pair.of(left[0], left[1], name="the parameters that the runs cut or name otherwise"):
        return [*pairs, rest], []
    return pairs, list(dict.fromkeys(each["name"] or "one without a name" for pieces in left for each in pieces))
