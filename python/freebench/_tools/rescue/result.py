"""What a rescue found."""

import math
import pathlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from freebench._capture.fuzzing.margins import Margin
from freebench._core.plans.plan import WHOLE_MODEL, Plan, PlannedModule
from freebench._core.report.display import Summarised
from freebench._core.report.results import Finding, shown_path

_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Errors:
    """A step against the fully wide one: the worst relative errors, and the largest share of an update that is lost."""

    outputs: float
    gradients: float
    updates: float
    keeps_updates: bool

    @staticmethod
    def worst_of(several: Sequence["Errors"]) -> "Errors":
        outputs, gradients, updates = (
            max(getattr(each, name) for each in several) for name in ("outputs", "gradients", "updates")
        )
        return Errors(outputs, gradients, updates, all(each.keeps_updates for each in several))

    @property
    def worst(self) -> float:
        return max(self.outputs, self.gradients)

    def within(self, tolerance: float) -> bool:
        return self.worst <= tolerance and self.keeps_updates

    def __str__(self) -> str:
        parts = [f"outputs and loss {_off(self.outputs)}", f"gradients {_off(self.gradients)}"]
        return ", ".join(parts + [f"{self.updates:.0%} of an update lost"] * (0.005 <= self.updates < math.inf))


def _off(error: float) -> str:
    return f"{100 * error:.2g}% off" if error < 0.995 else "not finite" if math.isinf(error) else f"{error:.0%} off"


def _counted(count: int, one: str, several: str) -> str:
    return f"{count} {one if count == 1 else several}"


@dataclass(frozen=True)
class SourceChange:
    """Casts that do in the source what the plan's modules do. A run with them was within the tolerance."""

    file: str
    lines: tuple[tuple[int, str, str], ...]
    """Each has a line's number, its text today and its new text."""


@dataclass(frozen=True, repr=False)
class Rescue(Summarised):
    """What `rescue` found. Printing it gives the summary."""

    outcome: Literal["rescued", "not needed", "beyond precision", "not confirmed"]
    plan: Plan | None
    """If the outcome is "not confirmed", the best one that was found, if any is better than none."""
    before: Errors
    after: Errors
    """Under the plan, on the worst of the batches."""
    tolerance: float
    trials: int
    findings: tuple[Finding, ...]
    file: pathlib.Path | None = None
    """The plan's."""
    widened_calls: float | None = None
    """The share of the step's checked calls that the plan keeps wide."""
    engine_cost: float | None = None
    """The time of one step under `plan=`, over that of one plain step."""
    casts_cost: float | None = None
    """The same under `apply`; None if the plan needs the engine."""
    missed: tuple[str, ...] = ()
    """What the wide step could not follow, if that is why a step within the tolerance is "not confirmed"."""
    searched_on: int = 1
    """The number of batches that the search saw."""
    confirmed_on: int = 0
    """The number of other batches on which the plan was then within the tolerance."""
    neighbours: int = 0
    """The same for neighbours of the batches, and for batches with another dropout seed."""
    margin: Margin | None = None
    """The least that the plan leaves; None if nothing is near enough to tell, or if the plan needs the engine."""
    bytes_cost: float | None = None
    """The bytes that a forward pass reads and writes under `apply`, over those of a plain one."""
    all_wide_bytes_cost: float | None = None
    """The same with the whole model wide."""
    source_change: SourceChange | None = None
    has_update: bool = True
    """Whether an optimizer stepped within the step. If not, the weights' updates were not looked at."""

    def _headline(self) -> str:
        if self.missed:
            return f"cannot tell: the step seems fine, but freebench could not check {', '.join(self.missed)}"
        if self.outcome == "not confirmed":
            return "not rescued: no plan mends every batch" + "; this one comes nearest" * bool(self.plan)
        if self.outcome == "not needed":
            batches = _counted(self.searched_on, "batch", "batches")
            return f"nothing to rescue: on {batches}, the step is within the tolerance of the same step run wide"
        return (
            "rescued"
            if self.outcome == "rescued"
            else "precision cannot help: the step has the fault when run wide too"
        )

    def _contents(self, plan: Plan) -> Iterator[str]:
        kept = [*map(_described, plan.modules), *plan.lines]
        if kept:
            yield f"kept wide: {_some(kept)}"
        for by, state in dict.fromkeys((each.by, each.state) for each in plan.updates):
            names = [each.name for each in plan.updates if (each.by, each.state) == (by, state)]
            weights = f"all {'other ' * (len(plan.updates) > 1)}weights" if names == ["*"] else _some(names)
            yield f"{by} updates: {weights}" + f", with the optimizer's {' and '.join(state)} in float32" * bool(state)

    def _evidence(self) -> Iterator[str]:
        unseen = [_counted(self.confirmed_on, "other batch", "other batches")] * bool(self.confirmed_on)
        unseen += [_counted(self.neighbours, "variation", "variations") + " of the given data"] * bool(self.neighbours)
        found = f"found on {_counted(self.searched_on, 'batch', 'batches')}"
        yield f"{found}, and confirmed on {' and '.join(unseen)}" if unseen else f"{found}, and confirmed on no other"
        if not self.confirmed_on:
            yield "that is weak evidence: give it 8 batches to confirm the plan on real data"
        if margin := self.margin:
            where = f"{pathlib.Path(margin.file).name}:{margin.line}" + f", module {margin.module}" * bool(
                margin.module
            )
            yield f"least margin: values can grow {margin.factor:.3g} times before {margin.dtype} overflows at {where}"

    def _use(self) -> Iterator[str]:
        if self.casts_cost is not None:
            cost = f"cost: a step takes about {self.casts_cost:.1f} times as long"
            if self.bytes_cost is not None and self.plan and self.plan.modules:
                cost += f", and its forward pass moves {self.bytes_cost:.2f} times the bytes"
                cost += f", against {self.all_wide_bytes_cost:.2f} with the whole model wide"
            yield cost
            yield f"use it: freebench.apply(model, {str(self.file)!r})"
        if self.engine_cost is not None:
            how = "use it (casts cannot do this)" if self.casts_cost is None else "or, with no change to the program"
            yield f"{how}: freebench run --plan {self.file} ..., at {self.engine_cost:.2g} times a step's time"
        if change := self.source_change:
            yield f"or make this change to {shown_path(change.file)}, which was run and is within the tolerance:"
            for number, old, new in change.lines:
                yield f"  {number} - {old}"
                yield f"  {number} + {new}"

    def summary(self) -> str:
        """The text that is printed when the rescue ends."""
        lines = [f"before: {self.before}"] * (self.outcome != "beyond precision")
        if self.outcome == "not needed" and not self.has_update:
            lines.append("no optimizer was stepped, so the weights' updates were not checked; put it into `step`")
        if self.plan is not None and self.plan.updates and self.before.keeps_updates:
            lines.append(
                "this step keeps its update, but the optimizer's state or later, smaller updates need more bits"
            )
        if self.plan is not None:
            lines += [f"after:  {self.after}", *self._contents(self.plan)]
            lines += [*(self._evidence() if self.outcome == "rescued" else ()), *self._use()]
        if self.outcome != "rescued":
            lines += ["the findings:"] * bool(self.findings)
            for finding in self.findings[:3]:
                lines.append(
                    f"{shown_path(finding.file)}:{finding.line}: {finding.kind} in {finding.api}. {finding.evidence}"
                )
                lines.append(f"  {finding.advice}")
        headline = f"freebench: {self._headline()} ({self.trials} trials, tolerance {100 * self.tolerance:.2g}%)"
        return "\n  ".join([headline, *lines]) + "\n"


def _described(module: PlannedModule) -> str:
    name = "the whole model" if module.name == WHOLE_MODEL else f"module {module.name}"
    if module.lines:
        name = ", ".join(place for place, _ in module.lines) + f" of {name}" * (module.name != WHOLE_MODEL)
    return name + f" in {module.dtype}" * (module.dtype != "float32") + " (its result stays wide)" * module.stays_wide


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
