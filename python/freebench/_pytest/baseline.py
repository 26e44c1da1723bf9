"""The file of each test's known findings."""

import json
import pathlib
from typing import Any

from freebench._core.report.results import read_finding

_FORMAT = 1
Findings = dict[str, list[dict[str, Any]]]
"""By a test's node id, as report.json has them."""


def load(file: pathlib.Path) -> Findings:
    try:
        document = json.loads(file.read_bytes())
        if (version := document["freebench_baseline"]) != _FORMAT:
            raise ValueError(f"it has format {version}, which needs a newer freebench")
        for findings in document["tests"].values():
            for each in findings:
                read_finding(each)
    except FileNotFoundError:
        raise ValueError(f"baseline: there is no '{file}'; make it with --freebench-update-baseline") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"baseline: cannot use '{file}' ({error!r}); name one that --freebench-update-baseline wrote"
        ) from None
    return document["tests"]  # type: ignore[no-any-return]


def save(file: pathlib.Path, findings: Findings) -> None:
    tests = {test: each for test, each in sorted(findings.items()) if each}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"freebench_baseline": _FORMAT, "tests": tests}, indent=1) + "\n", "utf-8")
