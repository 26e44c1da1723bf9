"""Precision rescue: the search for the smallest repair, and its confirmation."""

import dataclasses
import glob
import math
import pathlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from freebench._capture.trials.model_step import ModelStep, Step
from freebench._capture.trials.trial import Outcome, Trial
from freebench._core.messages import print_text
from freebench._core.options import Path, require_tolerance, writable_folder
from freebench._core.plans.plan import WHOLE_MODEL, Plan, PlannedModule
from freebench._core.report.results import Finding, read_accuracy, read_finding
from freebench._core.scratch import scratch_folder
from freebench._core.script import ScriptError
from freebench._engine import native

from .result import Errors, Rescue
from .search import Unit, Units, narrow, shrink, source_line, widening_sets, with_consumers

_NOT_REPEATABLE = (
    "rescue: two runs of the step from the same weights, buffers and generator state differ ({}), so trials cannot "
    "be compared. Look for a generator without a seed, an iterator that the step draws from, or a "
    "nondeterministic kernel: torch.use_deterministic_algorithms(True) names those"
)

_SECONDS_FOR_TIMING = 1.0
_MOST_TIMINGS = 5


class _Search:
    def __init__(self, step: Step, scratch: pathlib.Path, progress: "tqdm[Any]") -> None:
        self._step, self.scratch, self._progress = step, scratch, progress
        self._known: dict[frozenset[Unit], Errors] = {}
        self.trials = 0
        self._seconds_to_start = 0.0

    def _trial(self, casts: Plan | None, settings: dict[str, object], notes_returns: bool = False) -> Outcome:
        with scratch_folder(self.scratch) as out:
            engine = {"out": str(out), "reproducer_size": 1, **settings} if settings else None
            plan = casts and dataclasses.astuple(casts)
            return self._step.run(Trial, settings=engine, casts=plan, notes_returns=notes_returns)

    def run(self, what: str, notes_returns: bool = False, casts: Plan | None = None, **settings: object) -> Outcome:
        self._progress.set_postfix_str(what)
        began = time.perf_counter()
        outcome = self._trial(casts, settings, notes_returns)
        self._seconds_to_start = time.perf_counter() - began - outcome.seconds
        self.trials += 1
        self._progress.update()
        return outcome

    def seconds(self, first: Outcome, casts: Plan | None = None, **settings: object) -> float:
        """The best of `first` and of as many repeats as are quickly had; those are for the clock alone."""
        times, deadline = [first.seconds], time.perf_counter() + _SECONDS_FOR_TIMING - self._seconds_to_start
        while len(times) < _MOST_TIMINGS and time.perf_counter() + first.seconds < deadline:
            times.append(self._trial(casts, settings).seconds)
        return min(times)

    def errors(self, trial: Outcome) -> Errors:
        return Errors(*native.deviation(trial, self.wide)[:-1])

    def errors_with(self, units: Units) -> Errors:
        if frozenset(units) not in self._known:
            modules = [
                unit.name if unit.name == WHOLE_MODEL else glob.escape(unit.name) for unit in units if not unit.is_line
            ]
            lines = [unit.name for unit in units if unit.is_line]
            trial = self.run(f"{len(units)} kept wide", handler="fix", modules=modules, lines=lines)
            self._known[frozenset(units)] = self.errors(trial)
        return self._known[frozenset(units)]

    def survey(self) -> None:
        self.checked = self.run("checking", notes_returns=True, handler="check", explain=True)
        self.plain = self.run("repeating")
        apart = native.deviation(self.plain, self.checked)
        is_identical = apart[-1]
        if not is_identical:
            raise ValueError(_NOT_REPEATABLE.format(Errors(*apart[:-1])))
        if not self.plain.outputs:
            raise ValueError("rescue: the step gave no floating tensor to compare; let `step` return the loss")
        self.wide = self.run("all wide", handler="fix")

    def smallest(
        self, suspects: Sequence[Finding], before: Errors, tolerance: float, is_chosen: bool
    ) -> tuple[Units, float]:
        def is_enough(units: Units) -> bool:
            return self.errors_with(units).within(tolerance)

        extra = (
            () if before.keeps_updates else tuple(source_line(file, line) for file, line in self.checked.update_sites)
        )
        steps = map(read_accuracy, self.checked.report["accuracy"])
        shares = next((step.shares for step in steps), ()) if before.worst > tolerance else ()
        candidates = [extra + candidate for candidate in widening_sets(suspects, shares) if candidate + extra]
        ordinary = tolerance
        for candidate in [*candidates, (*extra, Unit(WHOLE_MODEL))]:
            left = self.errors_with(candidate)
            if not is_chosen and candidate in candidates and left.keeps_updates:
                tolerance = native.rescue_tolerance(ordinary, before.worst, left.worst)
            if is_enough(candidate):
                break
        else:
            return (), tolerance
        paths = self.checked.paths
        return narrow(shrink(candidate, is_enough), paths, candidates[0] if candidates else (), is_enough), tolerance

    def plan_for(self, units: Units, dtype: str, handed_on: Units = ()) -> Plan:
        def planned(unit: Unit) -> PlannedModule:
            returns = self.checked.returns.get("" if unit.name == WHOLE_MODEL else unit.name, ())
            return PlannedModule(unit.name, dtype, (dtype,) * len(returns) if unit in handed_on else returns)

        return Plan(
            tuple(planned(unit) for unit in handed_on + units if not unit.is_line),
            tuple(unit.name for unit in units if unit.is_line),
        )

    def cast(self, plan: Plan) -> Outcome | None:
        try:
            return self.run(f"casts to {plan.modules[0].dtype}", casts=plan)
        except (RuntimeError, TypeError, ValueError, ScriptError) as error:  # it mixes in tensors that casts miss
            if isinstance(error.__cause__, KeyboardInterrupt):
                raise
            return None

    def with_casts(self, units: Units, tolerance: float) -> tuple[Plan, Outcome | None]:
        """The smallest plan, in the narrowest dtype, by which casts rescue the step, and the trial that shows it."""
        is_castable = not any(unit.is_line for unit in units)
        for handed_on, rounded in [((), units), *with_consumers(units, list(self.checked.returns))] * is_castable:
            for dtype in ("float32", "float64"):
                plan = self.plan_for(rounded, dtype, handed_on)
                trial = self.cast(plan)
                errors = None if trial is None else self.errors(trial)
                if errors is not None and errors.within(tolerance):
                    return plan, trial
                if errors is not None and not errors.keeps_updates and math.isfinite(errors.worst):
                    return self.plan_for(units, "float32"), None  # casts hold no master weights
        return self.plan_for(units, "float32"), None


def _conclude(search: _Search, tolerance: float | None, out: pathlib.Path) -> Rescue:
    search.survey()
    report = search.checked.report
    findings, notes = (tuple(map(read_finding, report[each])) for each in ("findings", "notes"))
    wide_findings = map(read_finding, search.wide.report["findings"])
    before = search.errors(search.plain)
    shared = tuple(finding for finding in findings if finding.wide_run_shares_it)
    limit = tolerance or native.ordinary_deviation(report["dtype"] or "float32")
    result = Rescue("not needed", None, before, before, limit, search.trials, shared)
    if shared or (lasting := tuple(each for each in wide_findings if math.isinf(each.error))):
        return dataclasses.replace(result, outcome="beyond precision", findings=shared or lasting)
    if before.within(limit):
        missed = tuple(report["missed"] or search.wide.report["missed"])
        return dataclasses.replace(
            result, outcome="not confirmed" if missed else "not needed", findings=findings, missed=missed
        )

    suspects = findings or [note for note in notes if not note.wide_run_shares_it]
    units, limit = search.smallest(suspects, before, limit, is_chosen=tolerance is not None)
    result = dataclasses.replace(result, outcome="not confirmed", tolerance=limit, findings=findings)
    if not units:
        return dataclasses.replace(result, trials=search.trials)

    plan, cast = search.with_casts(units, limit)
    plan.save(draft := str(search.scratch / "plan.yaml"))
    confirming = search.run("confirming", plan=draft)
    result = dataclasses.replace(result, after=search.errors(confirming), trials=search.trials)
    if not result.after.within(limit):
        return result
    file = plan._publish(out / "plan.yaml")
    plain_seconds = search.seconds(search.plain)
    return dataclasses.replace(
        result,
        outcome="rescued",
        plan=plan,
        file=file,
        widened_calls=confirming.report["coverage"]["checked"] / search.wide.report["coverage"]["checked"],
        engine_cost=search.seconds(confirming, plan=draft) / plain_seconds,
        casts_cost=None if cast is None else search.seconds(cast, casts=plan) / plain_seconds,
    )


def rescue_step(step: Step, tolerance: float | None, out: Path, quiet: bool) -> Rescue:
    if tolerance is not None:
        require_tolerance(tolerance)
    folder = writable_folder(out)
    with (
        scratch_folder() as scratch,
        tqdm(desc="freebench rescue", unit=" trials", leave=False, disable=quiet or None) as progress,
    ):
        result = _conclude(_Search(step, scratch, progress), tolerance, folder)
    if not quiet:
        print_text(result.summary())
    return result


def rescue(
    model: torch.nn.Module,
    batch: Any,
    *,
    step: Callable[[Any, Any], Any] | None = None,
    tolerance: float | None = None,
    out: Path = "freebench-out",
    quiet: bool = False,
) -> Rescue:
    """Find a smallest set of modules or lines that, kept wide, brings a step close to the fully wide step.

    The step is `step(model, batch)`, which returns the outputs or the loss, and may call backward and an optimizer.
    By default it is `model(**batch)` for a dict, `model(*batch)` for a tuple and `model(batch)` otherwise. If it
    calls no backward and its result holds a scalar loss, backward follows. `tolerance` is the relative error allowed
    in outputs, loss and gradients. The model, the generators and whatever else the step can reach, such as its
    optimizer, scheduler and scaler, are left as they were. A confirmed plan is also written to `out`/plan.yaml.
    """
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    return rescue_step(ModelStep(model, batch, step), tolerance, out, quiet)
