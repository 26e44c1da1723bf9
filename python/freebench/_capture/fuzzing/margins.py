"""How much each line's values may grow. handlers/margins.cpp measures it."""

import json
from dataclasses import dataclass
from typing import Any

from freebench._capture.run import Run

from .judge import Judge
from .subject import Subject


@dataclass(frozen=True)
class Margin:
    """A line fails once one input of its call `api` is `factor` times as large. Of its modules, this is the first."""

    factor: float
    file: str
    line: int
    module: str
    api: str
    dtype: str
    kind: str = "overflow"
    largest: float | None = None
    """That input's largest value today; None if a trial of the whole step has found the margin."""


def margins_of(subject: Subject, judge: Judge) -> list[Margin]:
    """Least first."""
    case = subject.given
    with subject.trying(case):
        inputs = subject.nest(subject.laid_out(case, None))
        with judge.watching("margins", perturb="no_change", stage="forward") as run:
            subject.call(*inputs)
    by_line = {(each["file"], each["line"]): each for each in reversed(read_margins(run))}
    return sorted((Margin(**each) for each in by_line.values()), key=lambda each: each.factor)


def read_margins(run: Run) -> list[dict[str, Any]]:
    """Least first. A line with little margin has an entry for each of its modules."""
    file = run._session.out() / "margins.json"
    return sorted(json.loads(file.read_bytes()) if file.exists() else [], key=lambda each: each["factor"])
