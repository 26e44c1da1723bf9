"""Finishes a run's folder: one report for all its processes, with its page and tables."""

import json
import pathlib
from collections.abc import Sequence

from freebench._engine import native

from . import page
from .results import read_finding
from .terminal import next_steps


def publish(path: pathlib.Path, program: Sequence[str] = (), seconds: float = 0) -> str:
    """`path` is the folder or its report.json. Processes that are still running get `seconds`. Returns the summary."""
    out = path if path.is_dir() else path.parent
    native.read_report(path)  # nothing is written unless it is sound
    native.update_reports(out, seconds)
    text, summary = native.read_report(path)
    report = json.loads(text)
    file = page.write(report, out)
    native.write_tables(out)
    warnings = "".join(f"  warning: {each}\n" for each in report["warnings"][:5] if each not in report["gaps"])
    return summary + warnings + next_steps([read_finding(record) for record in report["findings"]], file, out, program)
