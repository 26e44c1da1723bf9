"""What appeared, went or got worse between two reports."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass

from freebench._core.options import Path
from freebench._core.sources import CELL
from freebench._engine import native

from .results import SEVERITIES, Finding, read_finding


def findings_in(path: Path) -> list[Finding]:
    return [read_finding(record) for record in json.loads(native.read_report(path)[0])["findings"]]


def _by_site(findings: Iterable[Finding]) -> dict[tuple[str, ...], list[Finding]]:
    """A site leaves out the line, the folder, the count and the rank, which edits and other machines change."""
    sites: dict[tuple[str, ...], dict[int, Finding]] = {}
    for each in findings:
        file = "" if each.file.startswith(CELL) else os.path.basename(each.file)
        for module in each.modules or [each.module]:
            site = (module, each.api.rsplit(".", 2)[0], each.stage, each.kind, file, each.layer)
            sites.setdefault(site, {}).setdefault(each.line, each)
    return {site: list(lines.values()) for site, lines in sites.items()}


@dataclass(frozen=True)
class Changes:
    appeared: list[Finding]
    went: list[Finding]
    worse: list[tuple[Finding, Finding]]
    same: int

    def summary(self) -> str:
        def line(each: Finding) -> str:
            return f"{each.file}:{each.line}: {each.kind} in {each.api}" + (
                f", module {each.module}" if each.module else ""
            )

        counts = (
            f"{len(self.appeared)} appeared, {len(self.worse)} got worse, {len(self.went)} went, {self.same} stayed"
        )
        lines = [
            f"freebench: {counts}",
            *(f"  appeared  {line(each)} ({each.severity})" for each in self.appeared),
            *(f"  worse     {line(new)}, from {old.error:.2g} to {new.error:.2g}" for old, new in self.worse),
            *(f"  went      {line(each)}" for each in self.went),
        ]
        return "\n".join(lines) + "\n"


def changes(before: Iterable[Finding], after: Iterable[Finding]) -> Changes:
    old, new = _by_site(before), _by_site(after)
    # A finding's error is that of its worst module.
    by_site = ((site, pair) for site in new for pair in zip(old.get(site, []), new[site], strict=False))
    pairs = [(was, now) for site, (was, now) in by_site if now.module == site[0]]
    worse = [(was, now) for was, now in pairs if native.is_much_worse(was.error, now.error)]
    return Changes(
        appeared=list(dict.fromkeys(each for site in new for each in new[site][len(old.get(site, [])) :])),
        went=list(dict.fromkeys(each for site in old for each in old[site][len(new.get(site, [])) :])),
        worse=worse,
        same=len(pairs) - len(worse),
    )


def failing(findings: Iterable[Finding], baseline: Iterable[Finding], severity: str) -> list[Finding]:
    """Those of this severity or above that are new, or much worse than in the baseline."""
    changed = changes(baseline, findings)
    candidates = changed.appeared + [now for _, now in changed.worse]
    return [each for each in candidates if SEVERITIES.index(each.severity) >= SEVERITIES.index(severity)]
