"""`--fail-on` and `--baseline`: decides from the files that the program has left, however it ended."""

import json
from collections.abc import Sequence

from freebench._core.report.changes import failing
from freebench._core.report.results import Finding, read_finding, shown_path
from freebench._engine import native

from .launch import SECONDS_FOR_LAST_RANK, Settings

FAULT_REMAINS = 3
NOT_CHECKED = 4


def verdict(
    settings: Settings, severity: str, baseline: Sequence[Finding] | None, allows_unseen: bool
) -> tuple[int, str]:
    """The exit code, and its reason."""
    try:
        native.update_reports(settings.report, SECONDS_FOR_LAST_RANK)
        report = json.loads(native.read_report(settings.report)[0])
    except (OSError, ValueError):
        return NOT_CHECKED, "since the program left no report"
    if failed := failing(map(read_finding, report["findings"]), baseline or (), severity):
        which = f"{len(failed)} {'new ' * (baseline is not None)}finding{'s' * (len(failed) > 1)}"
        worst = f"{shown_path(failed[0].file)}:{failed[0].line}"
        return FAULT_REMAINS, f"on {which} of severity {severity} or above; the worst is at {worst}"
    accepted = (each for each in report["notes"] if each["advice"].startswith("Accepted: "))
    is_accepted = baseline is not None or any({"gradient", "weight"} & set(each["reached"]) for each in accepted)
    if report["harm"]["verdict"] == "harmful" and not is_accepted:
        return FAULT_REMAINS, f"on the forecast: {report['harm']['reason']}"
    if report["gaps"] or not report["complete"]:
        return NOT_CHECKED, f"since {next(iter(report['gaps']), 'the program did not end its report')}"
    if (missed := report["missed"]) and not allows_unseen:
        return NOT_CHECKED, f"since freebench could not check {', '.join(missed)}; pass --allow-unseen to accept that"
    options = settings.options()
    is_left_out = isinstance(options, native.Options) and not options.selects_rank(settings.rank or 0)
    if report["coverage"]["checked"] == 0 and not (is_left_out and settings.rank is not None):
        return NOT_CHECKED, "since nothing was checked"
    return 0, ""
