"""How much each line's values may grow. handlers/margins.cpp measures it."""

import json
from dataclasses import dataclass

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
    file = run._session.out() / "margins.json"
    entries = json.loads(file.read_bytes()) if file.exists() else []
    return sorted((Margin(**each) for each in entries), key=lambda each: each.factor)
