"""What a search has found, in words and in files."""

import dataclasses
import json
import pathlib
import shlex
from dataclasses import dataclass, field
from typing import Any

from freebench._core.report import page
from freebench._core.report.display import Summarised, source_at
from freebench._core.report.results import Finding, finite, shown_path
from freebench._engine import native

from .margins import Margin

_FORMAT = 1
_MARGINS_SHOWN = 3
_FINDINGS_SHOWN = 10


@dataclass(frozen=True, repr=False)
class FuzzFinding(Finding):
    """A finding that only other inputs than the given ones show."""

    witness: tuple[Any, ...] = field(default=(), repr=False, compare=False)
    """The arguments that show it."""
    change: str = ""
    """How they, or the model's weights, differ from the given ones."""

    def _lines(self) -> list[str]:
        return [f"When {self.change}.", *super()._lines()]


def _place(each: Finding | Margin) -> str:
    return f"{shown_path(each.file)}:{each.line}"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.items())


@dataclass(frozen=True, repr=False)
class Fuzzing(Summarised):
    """What `fuzz` found. Printing it gives the summary."""

    findings: list[FuzzFinding]
    """One for each line, worst first."""
    margins: list[Margin]
    """One for each line that has a margin below 65,536, least first."""
    reach: float
    tried: dict[str, int]
    """How many trials were judged, by their kind. The next two count those that raised, and those without time."""
    refused: dict[str, int]
    left: dict[str, int]
    missed: tuple[str, ...]
    """What the engine could not check in some trial."""
    out: pathlib.Path
    page: pathlib.Path | None = None

    def _remarks(self) -> list[str]:
        remarks = [
            f"tried: {_counts(self.tried) or 'only the given inputs'}",
            f"the function raised an error on these, which is no finding: {_counts(self.refused)}" * bool(self.refused),
            f"no time was left for: {_counts(self.left)}" * bool(self.left),
            f"not checked in some trials: {', '.join(self.missed)}" * bool(self.missed),
        ]
        return [each for each in remarks if each]

    def _headline(self) -> str:
        count, trials = len(self.findings), sum(self.tried.values()) + 1
        found = f"{count} finding{'s' * (count > 1)}" if count else "no findings"
        return f"{found} in {trials} trial{'s' * (trials > 1)}, with values up to {self.reach:g} times as large"

    def summary(self, with_files: bool = True) -> str:
        lines = [f"freebench: fuzz: {self._headline()}"]
        for number, each in enumerate(self.findings[:_FINDINGS_SHOWN], 1):
            module = f", module {each.module}" * bool(each.module)
            lines.append(f"  {number}. {_place(each)}: {each.kind} ({each.severity}) in {each.api}{module}")
            script = f"The witness, in plain PyTorch: {shlex.quote(str(self.out / each.reproducer))}" * (
                with_files and bool(each.reproducer)
            )
            lines += [f"     {text}" for text in (*each._lines(), script) if text]
        if self.findings[_FINDINGS_SHOWN:]:
            lines.append(f"  and {len(self.findings) - _FINDINGS_SHOWN} more, which are on the page")
        lines += ["  the least margins, or how much a line's values can grow before it fails:"] * bool(self.margins)
        for margin in self.margins[:_MARGINS_SHOWN]:
            module = f", module {margin.module}" * bool(margin.module)
            lines.append(f"    {margin.factor:.3g} times ({margin.kind}): {_place(margin)}, {margin.api}{module}")
        lines += [f"  {each}" for each in self._remarks()] + [f"  page: {self.page}"] * (with_files and bool(self.page))
        return "\n".join(lines) + "\n"

    def data(self) -> dict[str, Any]:
        """As fuzz.json has it."""
        findings = [dataclasses.asdict(dataclasses.replace(each, witness=())) for each in self.findings]
        data = {
            "format": _FORMAT,
            "findings": [{key: value for key, value in each.items() if key != "witness"} for each in findings],
            "margins": [dataclasses.asdict(each) for each in self.margins],
            **{name: getattr(self, name) for name in ("reach", "tried", "refused", "left", "missed")},
        }
        plain: dict[str, Any] = finite(data)
        return plain

    def written(self) -> "Fuzzing":
        data = self.data()
        native.write_own(self.out / "fuzz.json", json.dumps(data, indent=1).encode())
        for each in data["findings"] + data["margins"]:
            each["source"] = source_at(each["file"], each["line"])
            each["file"] = shown_path(each["file"])
        data |= {"headline": self._headline(), "remarks": self._remarks()}
        return dataclasses.replace(self, page=page.write(data, self.out, "fuzz"))
