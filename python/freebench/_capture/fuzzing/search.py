"""Tries the candidates until the time is up, and shrinks each one that shows a new fault."""

import collections
import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from freebench._core.report.results import Finding

from .case import Case
from .edits import changed_indices
from .judge import Judge, RefusedError, Seen
from .plan import Candidate
from .subject import Subject

CLEAR = 4.0
"""In tolerances: a witness is not shrunk to an error below this, so that it shows the fault beyond doubt."""
_HALVINGS = 4
_ROOM = 2
"""A large case may take the time that is left, divided by this."""
Site = tuple[str, int]


class Shown(NamedTuple):
    finding: Finding
    case: Case
    strength: float


@dataclass
class Tally:
    """It may go on over several searches."""

    shown: dict[Site, Shown] = field(default_factory=dict)
    tried: collections.Counter[str] = field(default_factory=collections.Counter)
    """By family, like the next two."""
    refused: collections.Counter[str] = field(default_factory=collections.Counter)
    left: collections.Counter[str] = field(default_factory=collections.Counter)


def _site(finding: Finding) -> Site:
    return finding.file, finding.line


def _family(candidate: Candidate) -> str:
    families = [each.family for each in candidate]
    return "combinations" if families[1:] == families[:1] else families[0]


def _identity(case: Case) -> object:
    digest = hashlib.blake2b()
    for each in case.tensors:
        digest.update(each.to_dense().cpu().resolve_conj().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.digest(), repr(
        ([each.shape for each in case.tensors], case.layouts, case.is_stale, case.frozen, case.weights)
    )


class Search:
    def __init__(self, subject: Subject, judge: Judge, tally: Tally, deadline: float) -> None:
        """The given inputs are judged whatever the time. Raises what the function raises on them."""
        self._subject, self._judge, self._tally, self._deadline = subject, judge, tally, deadline
        began = time.monotonic()
        try:
            given = judge(subject.given)
        except RefusedError as refusal:
            raise refusal.__cause__ or ValueError(f"inputs: {refusal} on them; give inputs on which it works") from None
        self.seconds_of_trial = time.monotonic() - began
        self._known = {_identity(subject.given)}
        self.as_given = {_site(each): Shown(each, subject.given, given.strength) for each in reversed(given.findings)}

    def _has_time(self, trials: float = 1) -> bool:
        return time.monotonic() + trials * self.seconds_of_trial < self._deadline

    def _case_of(self, candidate: Candidate) -> Case | None:
        case = self._subject.given
        for edit in candidate:
            with contextlib.suppress(RuntimeError):  # a climb calls the function, which may refuse
                case = edit.on(case) or case
        return case if case.words else None

    def _seen(self, case: Case) -> Seen:
        began = time.monotonic()
        seen = self._judge(case)
        self.seconds_of_trial = (self.seconds_of_trial + time.monotonic() - began) / 2
        return seen

    def run(self, candidates: Sequence[Candidate], advance: Callable[[], object], least: int = 0) -> int:
        """Tries `least` cases whatever the time. Returns how many candidates it has been through."""
        self._tally.left.clear()
        for done, candidate in enumerate(candidates):
            if least <= 0 and not self._has_time():
                self._tally.left.update(map(_family, candidates[done:]))
                return done
            advance()
            if candidate[0].cost > 1 and not self._has_time(_ROOM * candidate[0].cost):
                self._tally.left[_family(candidate)] += 1
                continue
            if (case := self._case_of(candidate)) is None or (identity := _identity(case)) in self._known:
                continue
            self._known.add(identity)
            try:
                seen = self._seen(case)
            except RefusedError:
                self._tally.refused[_family(candidate)] += 1
                continue
            least -= 1
            self._tally.tried[_family(candidate)] += 1
            self._enter(candidate, case, seen)
        return len(candidates)

    def _enter(self, candidate: Candidate, case: Case, seen: Seen) -> None:
        """The worst finding alone, since the others often follow from it."""
        new = next((each for each in seen.findings if _site(each) not in self.as_given), None)
        if new is None or seen.strength <= 1:
            return
        before = self._tally.shown.get(_site(new))
        if before is None or before.strength < min(CLEAR, seen.strength):
            self._tally.shown[_site(new)] = self._shrunk(candidate, Shown(new, case, seen.strength))

    def _shrunk(self, candidate: Candidate, shown: Shown) -> Shown:
        """Leaves out edits, then makes each smaller, then confines it to fewer rows."""
        needed = min(CLEAR, shown.strength)

        def holds(smaller: Candidate) -> bool:
            nonlocal candidate, shown
            case = self._case_of(smaller) if self._has_time(candidate[0].cost) else None
            if case is None or _identity(case) == _identity(shown.case):
                return False
            with contextlib.suppress(RefusedError):
                seen = self._seen(case)
                same = [each for each in seen.findings[:1] if _site(each) == _site(shown.finding)]
                if same and seen.strength >= needed:
                    candidate, shown = smaller, Shown(same[0], case, seen.strength)
                    return True
            return False

        def with_edit(index: int, **changes: object) -> Candidate:
            return (*candidate[:index], replace(candidate[index], **changes), *candidate[index + 1 :])  # type: ignore[arg-type]

        for edit in candidate * (len(candidate) > 1):
            holds(tuple(each for each in candidate if each is not edit))
        for index in range(len(candidate)):
            too_little = 0.0
            for _ in range(_HALVINGS):
                amount = (too_little + candidate[index].amount) / 2
                too_little = too_little if holds(with_edit(index, amount=amount)) else amount
        if len(candidate) == 1:
            while any(holds(with_edit(0, rows=half)) for half in self._halves(shown.case, candidate[0].rows)):
                pass
        return shown

    def _halves(self, case: Case, rows: range | None) -> Iterator[range]:
        """Of the rows that differ, if they are of one input. A square matrix may have to stay symmetric."""
        if len(indices := changed_indices(self._subject.given, case)) != 1:
            return
        old, new = self._subject.given.tensors[indices[0]], case.tensors[indices[0]]
        if (
            old.shape != new.shape
            or old.dim() < 2
            or (old.dim() == 2 and len(old) == old.shape[1] and old.equal(old.T))
        ):
            return
        rows = rows or range(len(old))
        if int((old != new).flatten(1).any(1).sum()) > 1:
            yield from (rows[: len(rows) // 2], rows[len(rows) // 2 :])
