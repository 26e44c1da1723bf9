"""The records of report.json as Python objects. docs/report.md describes each field."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class PathStep:
    """A call on an error's way: its `role` is "origin", "flipped" or "grew"."""

    role: str
    api: str
    module: str
    file: str
    line: int


@dataclass(frozen=True)
class Finding:
    """One unstable site: an operator at a source line in a module. It describes the site's worst call."""

    kind: str
    severity: str
    api: str
    stage: str
    module: str
    file: str
    line: int
    error: float
    limit: float
    count: int
    step: int
    rank: int
    dtype: str
    shape: tuple[int, ...]
    input: str
    evidence: str
    advice: str
    path: tuple[PathStep, ...]
    reached: tuple[str, ...]
    wide_run_shares_it: bool
    layer: str
    reproducer: str


@dataclass(frozen=True)
class Coverage:
    """What became of every call: `seen` is `checked` plus all of `skipped` and `failed`, which go by reason."""

    seen: int
    checked: int
    skipped: dict[str, int]
    failed: dict[str, int]
    twins_dropped: int = 0
    unseen: dict[str, int] = field(default_factory=dict)
    """Steps, compiled graphs and processes whose calls are not in `seen`."""


def read_finding(record: dict[str, Any]) -> Finding:
    converted: dict[str, Any] = {
        "error": float(record["error"]),
        "limit": float(record["limit"]),
        "shape": tuple(record["shape"]),
        "path": tuple(PathStep(**step) for step in record["path"]),
        "reached": tuple(record["reached"]),
    }
    return Finding(**record | converted)
