"""What a rescue found."""

import math
import pathlib
from dataclasses import dataclass
from typing import Literal

from freebench._core.plans.plan import Plan
from freebench._core.report.results import Finding


@dataclass(frozen=True)
class Errors:
    """A step against the fully wide one: the worst relative errors, and the largest share of an update that is lost."""

    outputs: float
    gradients: float
    updates: float
    keeps_updates: bool

    @property
    def worst(self) -> float:
        return max(self.outputs, self.gradients)

    def within(self, tolerance: float) -> bool:
        return self.worst <= tolerance and self.keeps_updates

    def __str__(self) -> str:
        lost = f", {self.updates:.0%} of an update lost" if 0.005 <= self.updates < math.inf else ""
        return f"outputs and loss {self.outputs:.2g}, gradients {self.gradients:.2g}{lost}"


@dataclass(frozen=True)
class Rescue:
    """Only the outcome "rescued" has a plan, and a run from the plan's file has then shown `after`."""

    outcome: Literal["rescued", "not needed", "beyond precision", "not confirmed"]
    plan: Plan | None
    before: Errors
    after: Errors
    tolerance: float
    trials: int
    findings: tuple[Finding, ...]
    file: pathlib.Path | None = None
    widened_calls: float | None = None
    """The share of the step's checked calls that the plan keeps wide."""
    engine_cost: float | None = None
    """The time of one step under `plan=`, over that of one plain step."""
    casts_cost: float | None = None
    """The same under `apply`; None unless a run has shown that `apply` rescues the step too."""
    missed: tuple[str, ...] = ()
    """What the wide step could not follow, if that is why a step within the tolerance is "not confirmed"."""

    def summary(self) -> str:
        headline = {
            "rescued": "rescued",
            "not needed": "nothing to rescue: the step is within the tolerance of the fully wide one",
            "beyond precision": "precision cannot help: the fully wide step has the fault too",
            "not confirmed": "no rescue: no set of modules and lines was confirmed within the tolerance",
        }[self.outcome]
        if self.missed:
            headline = f"cannot tell: the step is close to the wide one, but that lacks {', '.join(self.missed)}"
        lines = [f"freebench: {headline} ({self.trials} trials, tolerance {self.tolerance:.2g})"]
        if self.outcome != "beyond precision":
            lines.append(f"  before: {self.before}")
        if self.plan is None:
            for finding in self.findings[:3]:
                lines.append(f"  {finding.file}:{finding.line}: {finding.kind} in {finding.api}. {finding.evidence}")
                lines.append(f"    {finding.advice}")
            return "\n".join(lines) + "\n"

        kept = [module.name for module in self.plan.modules] + list(self.plan.lines)
        casts = "" if self.casts_cost is None else f", and {self.casts_cost:.2f} times with casts"
        lines += [
            f"  after:  {self.after}",
            f"  kept wide: {', '.join(kept)}",
            f"  cost: {self.widened_calls:.1%} of the calls; one step took {self.engine_cost:.2f} times as long "
            f"through the engine{casts}",
            f"  next: freebench run --plan {self.file} ..."
            + ("" if self.casts_cost is None else f", or freebench.apply(model, {str(self.file)!r})"),
        ]
        if self.casts_cost is None:
            lines.append("  freebench.apply does not rescue this step: the plan needs the engine")
        return "\n".join(lines) + "\n"
