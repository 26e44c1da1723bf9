"""Holds the fingerprints of two traced steps against each other: their data, and where their modules part."""

import collections
import math
from typing import NamedTuple

from freebench._core.traces import Entry, joined

from .parameters import plain_name
from .sketches import lacking, may_hold_the_other, one_holds_the_other

_MOST_OF_THE_DATA = 0.9
_SAME_SUM = 1e-9


def distinct(entries: list[Entry], key: str) -> list[Entry]:
    """Ranks that hold the same values count once."""
    return list({tuple(each[key]["least"]): each for each in entries if key in each}.values())


def _of_all(entries: list[Entry], key: str) -> Entry | None:
    found = [each[key] for each in distinct(entries, key)]
    return joined(found) if found else None


def other_data(first: list[Entry], second: list[Entry]) -> str:
    """What shows that the two steps were given other data; empty if nothing does."""
    data = [[each["data"] for each in ranks] for ranks in (first, second)]
    lengths = [{length for each in some for length in each["row_lengths"]} for some in data]
    ours, theirs = (_of_all(some, "rows" if lengths[0] == lengths[1] else "values") for some in data)
    if ours and theirs:
        only_ours, only_theirs, shared = lacking(ours, theirs)
        if shared < _MOST_OF_THE_DATA * (shared + min(only_ours, only_theirs)) or not shared:
            return "the models were given other inputs"
    targets = [{tuple(each["targets"]) for each in ranks} for ranks in (first, second)]
    counts, sums = zip(
        *((sum(each[0] for each in some), sum(each[1] for each in some) % 2**64) for some in targets), strict=True
    )
    if counts[0] == counts[1] and sums[0] != sums[1]:
        return "the losses were given other targets"
    if {each["draws"] for each in first} - {0} != {each["draws"] for each in second} - {0}:
        return "the modules drew other random numbers, as for dropout; turn that off to compare them"
    return ""


class Parting(NamedTuple):
    name: str
    names: tuple[str, str]
    sentence: str


class Modules:
    def __init__(self, first: list[Entry], second: list[Entry]) -> None:
        self._sides = [self._by_name(ranks) for ranks in (first, second)]
        self._leader = int(len(second) < len(first))
        """The run whose order counts: the one on fewer ranks."""

    @staticmethod
    def _by_name(ranks: list[Entry]) -> dict[str, list[Entry]]:
        entries = collections.defaultdict(list)
        for rank in ranks:
            for name, each in rank["modules"].items():
                entries[plain_name(name)].append(each | {"name": name})
        return dict(entries)

    def in_order(self) -> list[str]:
        """As their first calls ended."""
        return list(self._sides[self._leader])

    def entry_of(self, name: str) -> Entry | None:
        """Of the innermost module, from this one outwards, that has a line of the user's."""
        entries = (side[each][0] for each in (name, *_around(name)) for side in self._sides if each in side)
        return next((each for each in entries if each["file"]), None)

    def agree(self, name: str, key: str = "output") -> bool | None:
        """None if a run lacks it."""
        ours, theirs = (_of_all(side.get(name, []), key) for side in self._sides)
        if ours is None or theirs is None:
            return None
        # The ranks may hold terms that are yet to be summed.
        size = math.sqrt(max(ours["squares"], theirs["squares"]))
        is_same_sum = abs(ours["sum"] - theirs["sum"]) <= _SAME_SUM * size < _SAME_SUM**0.5 * abs(ours["sum"])
        ranks = [
            (each[key], other)
            for side, other in zip(self._sides, (theirs, ours), strict=True)
            for each in side[name]
            if key in each
        ]
        is_same_set = one_holds_the_other(ours, theirs) and all(may_hold_the_other(*each) for each in ranks)
        return is_same_set or (is_same_sum and key != "real")

    def _has_other_name(self, name: str) -> bool:
        own = _of_all(self._sides[self._leader][name], "output")
        ours, theirs = self._sides[self._leader], self._sides[1 - self._leader]
        others = (each["output"] for some in theirs.values() for each in some if "output" in each)
        return (
            own is not None
            and not ours.keys() <= theirs.keys()
            and any(one_holds_the_other(own, each) for each in others)
        )

    def _names(self, name: str) -> tuple[str, str]:
        first, second = (side[name][0]["name"] if name in side else name for side in self._sides)
        return first, second

    def parting(self) -> Parting | None:
        """The first module whose output differs, unless one around it has the same output after all."""
        for name in self.in_order():
            if (
                self.agree(name) is not False
                or any(self.agree(each) for each in _around(name))
                or self._has_other_name(name)
            ):
                continue
            if self.agree(name, "input") is not False:
                return Parting(name, self._names(name), "is the first whose output differs")
            inner = name
            for outer in _around(name):
                if any(outer in side for side in self._sides) and self.agree(outer, "input") is not False:
                    return Parting(
                        outer,
                        self._names(outer),
                        f"is the first that differs: in its own code, before it calls {inner}",
                    )
                inner = outer
            return Parting(name, self._names(name), "is the first that differs, and its input does already")
        return None


def _around(name: str) -> list[str]:
    """The innermost first."""
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in reversed(range(len(parts)))]
