"""verification.jsonl: each verdict as it is made, so that a verification that was cut off can go on."""

import collections
import contextlib
import dataclasses
import itertools
import json
import pathlib
import time
from collections.abc import Iterator
from typing import Any

from .verdicts import STATUSES, Row

_FORMAT = 1
_HEAD = b'{"freebench_verification"'


@dataclasses.dataclass(frozen=True)
class Verdict:
    call: str
    api: str
    where: str
    are_drawn: bool
    rows: list[Row]

    def worst(self, stage: str | None = None) -> Row | None:
        rows = (each for each in self.rows if stage in (None, each.stage))
        return max(rows, key=lambda each: (STATUSES.index(each.status), each.error or 0), default=None)


def journal_in(folder: pathlib.Path) -> pathlib.Path:
    """Another's file of that name is passed over."""
    for number in itertools.count():
        file = folder / f"verification{f'.{number}' * bool(number)}.jsonl"
        if not file.exists():
            return file
        with file.open("rb") as stream:
            if stream.read(len(_HEAD)) == _HEAD:
                return file
    raise AssertionError("unreachable")


class Journal:
    def __init__(self, file: pathlib.Path, subject: object) -> None:
        """It goes on from the file if that is unfinished, and of the same `subject`."""
        self.file, self.subject = file, subject
        self.deaths: collections.Counter[str] = collections.Counter()
        """How often the process has ended within a call."""
        self.done: set[str] = set()
        lines = self._lines()
        head = next(lines, {})
        if head.get("freebench_verification", _FORMAT) != _FORMAT:
            raise ValueError(f"out: '{file}' is from a newer freebench; choose another folder")
        goes_on = head.get("subject") == json.loads(json.dumps(subject))
        for line in lines if goes_on else ():
            goes_on &= "complete" not in line
            if "begun" in line:
                self.deaths[line["begun"]] += 1
            elif "interrupted" in line:
                self.deaths[line["interrupted"]] -= 1
            elif "call" in line:
                self.done.add(line["call"])
        self.stamp = time.strftime("%Y%m%d%H%M%S")
        self._stream = file.open("a", encoding="utf-8", buffering=1)  # a script's process appends to it too
        if goes_on:
            self.stamp = f"{int(head['stamp']):014}"
            self._stream.write("\n")  # the last line may be cut off
        else:
            self._stream.truncate(0)
            self.deaths.clear()
            self.done.clear()
            self._add({"freebench_verification": _FORMAT, "subject": subject, "stamp": self.stamp})

    @contextlib.contextmanager
    def running(self, call: str) -> Iterator[None]:
        self._add({"begun": call})
        try:
            yield
        except KeyboardInterrupt:
            self._add({"interrupted": call})
            raise

    def excuse_last(self) -> None:
        """The process that ran the last call was ended by the user, not by that call."""
        if "begun" in (last := collections.deque(self._lines(), 1)[0]):
            self._add({"interrupted": last["begun"]})

    def add(self, verdict: Verdict) -> None:
        self._add(dataclasses.asdict(verdict))

    def complete(self) -> None:
        self._add({"complete": True})

    def close(self) -> None:
        self._stream.close()

    def __iter__(self) -> Iterator[Verdict]:
        for line in self._lines():
            if "call" in line:
                line["rows"] = [Row(**each) for each in line["rows"]]
                yield Verdict(**line)

    def _add(self, line: dict[str, Any]) -> None:
        self._stream.write(json.dumps(line) + "\n")

    def _lines(self) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), self.file.open("rb") as stream:
            for text in stream:
                with contextlib.suppress(ValueError):
                    if isinstance(line := json.loads(text), dict):
                        yield line
