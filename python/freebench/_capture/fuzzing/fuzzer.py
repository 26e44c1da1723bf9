"""One or more searches on a function or a model, and their result."""

import contextlib
import math
import pathlib
import time
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from freebench._core.report.results import SEVERITIES
from freebench._core.scratch import scratch_folder

from .judge import Judge
from .margins import Margin, margins_of
from .plan import candidates
from .result import FuzzFinding, Fuzzing
from .search import CLEAR, Search, Shown, Site, Tally
from .subject import Subject
from .witness_script import write_witness

SECONDS = 30.0


class Fuzzer:
    def __init__(
        self, out: pathlib.Path, reach: float, layers: Sequence[str] = (), seed: int = 0, **options: Any
    ) -> None:
        """`options` are those of `watch`."""
        if not (isinstance(reach, int | float) and 1 <= reach < math.inf):
            raise ValueError(f"reach: expected a factor of 1 or more, such as 4, got {reach!r}")
        self._out, self._reach, self._layers, self._seed, self._options = out, reach, layers, seed, options
        self._tally, self._next = Tally(), 0
        self._found: dict[Site, tuple[Shown, FuzzFinding]] = {}
        self._margins: list[Margin] | None = None
        self._missed: dict[str, None] = {}
        self.seconds_of_trial = 0.0

    def search(self, subject: Subject, seconds: float, quiet: bool, least: int = 0, with_given: bool = True) -> None:
        """Goes on where the last one ended. Without `with_given`, faults of the given inputs are left out."""
        if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
            raise ValueError(f"seconds: expected a time above 0, such as 30, got {seconds!r}")
        deadline = time.monotonic() + seconds
        with scratch_folder() as scratch:
            judge = Judge(subject, scratch, self._options)
            search = Search(subject, judge, self._tally, deadline)
            if self._margins is None:
                self._margins = margins_of(subject, judge)
            planned = candidates(subject, self._reach, self._layers, self._margins, self._seed)[self._next :]
            with contextlib.ExitStack() as stack:  # even a bar that is turned off would start a thread
                bar = None if quiet else tqdm(desc="freebench fuzz", total=len(planned), leave=False, disable=None)
                done = search.run(planned, (lambda: None) if bar is None else stack.enter_context(bar).update, least)
        self._next, self._seed = (self._next + done, self._seed) if done < len(planned) else (0, self._seed + 1)
        self._missed |= judge.missed | ({} if judge.checked_calls else {"any call at all": None})
        self.seconds_of_trial = search.seconds_of_trial
        for site, shown in ((search.as_given if with_given else {}) | self._tally.shown).items():
            if site not in self._found or self._found[site][0] is not shown:
                self._found[site] = shown, self._with_witness(subject, shown, [*self._found, site].index(site) + 1)

    def _with_witness(self, subject: Subject, shown: Shown, number: int) -> FuzzFinding:
        tensors, script = subject.laid_out(shown.case, subject.memory_for(shown.case)), None
        with contextlib.suppress(OSError):
            script = write_witness(subject, shown.case, tensors, self._out / "witnesses" / f"witness{number}.py")
        fields: dict[str, Any] = vars(shown.finding) | {
            "reproducer": str(script.relative_to(self._out)) if script else ""
        }
        return FuzzFinding(**fields, witness=subject.nest(tensors), change=shown.case.change)

    def _all_margins(self) -> list[Margin]:
        """A line may lose its digits long before any call of it overflows."""
        by_line = {(each.file, each.line): each for each in self._margins or ()}
        for site, ((finding, case, _), _) in self._found.items():
            if case.growth and len(case.words) == 1 and (site not in by_line or by_line[site].factor > self._reach):
                by_line[site] = Margin(case.growth, *site, finding.module, finding.api, finding.dtype, finding.kind)
        return sorted(by_line.values(), key=lambda each: each.factor)

    def result(self) -> Fuzzing:
        """Also writes its files."""

        def badness(pair: tuple[Shown, FuzzFinding]) -> tuple[float, int]:
            return min(pair[0].strength, CLEAR), SEVERITIES.index(pair[1].severity)

        findings = [each for _, each in sorted(self._found.values(), key=badness, reverse=True)]
        tried, refused, left = map(dict, (self._tally.tried, self._tally.refused, self._tally.left))
        result = Fuzzing(
            findings, self._all_margins(), self._reach, tried, refused, left, tuple(self._missed), self._out
        )
        return result.written()
