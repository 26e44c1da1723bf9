"""The records of report.json as Python objects. docs/report.md describes each field."""

import math
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .display import box, source_at

SEVERITIES = ("low", "medium", "high")


@dataclass(frozen=True)
class PathStep:
    """A call on an error's way: its `role` is "origin", "flipped", "grew" or "became NaN"."""

    role: str
    api: str
    module: str
    file: str
    line: int


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def shown_path(file: str) -> str:
    """Relative to the folder of installed packages or the working folder, if it lies within one."""
    return file.rpartition("-packages" + os.sep)[2].removeprefix(os.getcwd() + os.sep)


def _share(share: float) -> str:
    return "inf" if math.isinf(share) else f"{share:.0%}" if share >= 0.995 else f"{100 * share:.2g}%"


@dataclass(frozen=True, repr=False)
class Finding:
    """One fault: an operator at a source line, in however many modules. It describes the worst call."""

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
    stack: tuple[Frame, ...] = ()
    """From the program's script down to `line`."""
    batch: str = ""
    """A path within `out`, of the model's inputs and the generators' states."""
    modules: tuple[str, ...] = ()
    """All in which the line has this fault. `module` is the worst."""
    package: str = ""
    """Such as "transformers 5.27.0", if `file` belongs to an installed one."""
    workaround: str = ""
    """Then, what you can do without editing it."""

    @property
    def caller(self) -> Frame | None:
        """Your own innermost line on the way to the finding; None if the stack has none."""
        return next((each for each in reversed(self.stack) if "-packages" + os.sep not in each.file), None)

    def _title(self) -> str:
        others = f" and {len(self.modules) - 1} more" * (len(self.modules) > 1)
        module = f", module {self.module}{others}" * bool(self.module)
        place = f"{shown_path(self.file)}:{self.line}" if self.file else "an unknown line"
        return f"{self.kind} ({self.severity}) at {place} in {self.api}{module}"

    def _lines(self) -> list[str]:
        called = f", which you call at {shown_path(self.caller.file)}:{self.caller.line}" if self.caller else ""
        package = f"This line is in {self.package}{called}." * bool(self.package)
        return [each for each in (self.evidence, package, self.advice, self.workaround) if each]

    def __repr__(self) -> str:
        return f"<freebench.{type(self).__name__}: {self._title()}>"

    def __str__(self) -> str:
        return "\n  ".join([self._title(), *self._lines()])

    def _repr_html_(self) -> str:
        return box(self._title(), self._lines(), self.severity, source_at(self.file, self.line))


@dataclass(frozen=True)
class ErrorShare:
    """What one site, in forward and backward together, adds to a step's error: a `share` of 1 is all of it."""

    file: str
    line: int
    module: str
    api: str
    stage: str
    share: float


@dataclass(frozen=True, repr=False)
class Accuracy:
    """How far one step is from the wide run, in relative L2 distances. Each is None if the step had no such thing."""

    step: int
    rank: int
    loss_error: float | None
    gradient_error: float | None
    output_error: float | None
    parameter: str | None
    """Whose own gradient is furthest off."""
    parameter_error: float | None
    shares: tuple[ErrorShare, ...]
    from_branches: float
    lower_bound: tuple[str, ...]
    """What the wide run could not follow, so that the errors may be larger."""
    tolerance: float
    wide_dtype: str
    floor: float | None = None
    """How far one rounding of the weights and inputs moves the gradient, or else the output; None if not measured."""
    bias: float | None = None
    """The gradient's bias, as estimated after this step."""
    lost_update: float | None = None
    """The share of the weights' update that rounding dropped; None if no update was followed."""

    def __repr__(self) -> str:
        errors = {"gradient": self.gradient_error, "output": self.output_error, "loss": self.loss_error}
        parts = [f"{name} {_share(each)} off" for name, each in errors.items() if each is not None]
        parts += [] if self.floor is None else [f"floor {_share(self.floor)}"]
        return f"<freebench.Accuracy of step {self.step}: {'at least ' * bool(self.lower_bound)}{', '.join(parts)}>"


@dataclass(frozen=True, repr=False)
class Harm:
    """Whether the errors will cost the training anything."""

    verdict: str
    """One of "harmless", "harmful" and "unknown"."""
    noise: float
    """The part of the gradient's error that averages out over the steps, as a share of the gradient."""
    bias: float
    """The part that does not."""
    lost_update: float
    cost: float
    """What the three are forecast to add to the loss, as a share of the least that is harmful."""
    steps: int
    steps_needed: int
    """How many more checked steps would end an "unknown"; 0 if they would not."""
    reason: str
    shares: tuple[ErrorShare, ...]
    """Of the bias, if that is harmful; largest first."""

    def __repr__(self) -> str:
        return f"<freebench.Harm: {self.verdict}{'; ' * bool(self.reason)}{self.reason}>"

    def _repr_html_(self) -> str:
        return box(self.verdict, [self.reason], {"harmful": "high", "harmless": "good"}.get(self.verdict, "note"))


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
    scanned: int = 0
    """Calls whose results catch_nan has read, whatever else became of them."""


@dataclass(frozen=True)
class MemoryUse:
    """The most that the shadow has held at one time, in bytes."""

    limit: int
    """On the job's device; the largest that it has been."""
    on_device: int
    """Without the temporaries of the call in progress."""
    on_host: int
    on_disk: int


def read_finding(record: dict[str, Any]) -> Finding:
    converted: dict[str, Any] = {
        "error": float(record["error"]),
        "limit": float(record["limit"]),
        "shape": tuple(record["shape"]),
        "path": tuple(PathStep(**step) for step in record["path"]),
        "reached": tuple(record["reached"]),
        "modules": tuple(record.get("modules", ())),
        "stack": tuple(Frame(**frame) for frame in record["stack"]),
    }
    return Finding(**record | converted)


def read_accuracy(record: dict[str, Any]) -> Accuracy:
    converted: dict[str, Any] = {
        **{name: math.inf for name, value in record.items() if name.endswith(("_error", "floor")) and value == "inf"},
        "parameter": record["parameter"] or None,
        "shares": tuple(ErrorShare(**share) for share in record["shares"]),
        "lower_bound": tuple(record["lower_bound"]),
    }
    return Accuracy(**record | converted)


def read_harm(record: dict[str, Any]) -> Harm:
    converted: dict[str, Any] = {"shares": tuple(ErrorShare(**share) for share in record["shares"])}
    return Harm(**record | converted)


def finite(value: Any) -> Any:
    """JSON has no infinity and no NaN. Each becomes "inf", within lists and dicts too."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite(each) for each in value]
    return "inf" if isinstance(value, float) and not math.isfinite(value) else value
