"""What `advise` found."""

import math
import pathlib
from dataclasses import dataclass

from freebench._core.plans.plan import Plan

_SHOWN = 5


@dataclass(frozen=True)
class ModuleAdvice:
    """The predicted relative errors if this module alone is lowered. One is None if the step had no such thing."""

    module: str
    error: float
    """Of the output."""
    loss_error: float | None
    gradient_error: float | None
    work: float
    """Its share of the multiplications in all modules that can be lowered."""
    overflow: float
    """Its largest value, as a share of the format's largest. 0 for a format with scales, which see to that."""
    underflow: float
    """The largest share of one of its tensors that would become 0."""


def _percent(share: float | None) -> str:
    if share is None or math.isinf(share):
        return "-" if share is None else "inf"
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:.0%}"


@dataclass(frozen=True)
class Advice:
    to: str
    tolerance: float
    modules: tuple[ModuleAdvice, ...]
    """Worst first."""
    plan: Plan
    """Empty if no set of modules was confirmed within the tolerance."""
    work: float
    """The share that the plan lowers."""
    predicted_error: float
    error: float
    """Of the output, in a run with the plan."""
    remarks: tuple[str, ...]
    folder: pathlib.Path
    file: pathlib.Path | None = None
    """The plan's."""
    page: pathlib.Path | None = None

    def summary(self) -> str:
        count, limit = len(self.plan.lowered), _percent(self.tolerance)
        lines = [f"freebench: no module can go to {self.to} and keep the output within {limit}; try a larger tolerance"]
        if count:
            real, predicted = _percent(self.error), _percent(self.predicted_error)
            lines = [
                f"freebench: {count} of {len(self.modules)} modules ({self.work:.0%} of the work) can go to {self.to}",
                f"  the output is then {real} off (predicted {predicted}, tolerance {limit})",
            ]
        rows = [("worst, if lowered alone", "output", "loss", "gradient", "work", "become 0")]
        for each in self.modules[:_SHOWN]:
            numbers = map(_percent, (each.error, each.loss_error, each.gradient_error, each.work, each.underflow))
            rows.append((each.module + " (overflows)" * (each.overflow > 1), *numbers))  # type: ignore[arg-type]
        width = max(len(row[0]) for row in rows)
        lines += [f"  {name:{width}}" + "".join(f"{cell:>10}" for cell in cells) for name, *cells in rows]
        lines += [f"  {remark}" for remark in self.remarks]
        lines.append(f"  page: {self.page}")
        if count:
            lines.append(f"  try it: freebench.apply(model, {str(self.file)!r})")
        return "\n".join(lines) + "\n"
