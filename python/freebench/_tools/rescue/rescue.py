"""Precision rescue: finds a repair on some batches, and confirms it on others."""

import math
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from tqdm.auto import tqdm

from freebench._capture.trials.model_step import ModelStep, Step
from freebench._capture.trials.samples import Sample, sample_sets
from freebench._capture.trials.trial import Outcome
from freebench._core.messages import print_text
from freebench._core.options import Path, require_tolerance, writable_folder
from freebench._core.plans.plan import Plan
from freebench._core.plans.statements import statement_at
from freebench._core.scratch import scratch_folder
from freebench._engine import native

from .experiments import Experiments, Repair, findings_of, lasting_faults
from .result import Errors, Rescue
from .search import ENGINE, Search
from .source_change import source_change
from .units import WHOLE
from .updates import planned_updates

_NOT_REPEATABLE = (
    "rescue: two runs of the step from the same weights, buffers and generator state differ ({}), so trials cannot "
    "be compared. Look for a generator without a seed, an iterator that the step draws from, or a "
    "nondeterministic kernel: torch.use_deterministic_algorithms(True) names those"
)

_MOST_ROUNDS = 6
_PLAIN, _FIRST = Repair(), Sample()


def _first_look(experiments: Experiments) -> Outcome:
    """Checks the first batch, and makes sure that trials can be compared."""
    checked = experiments.check(Plan(), _FIRST)
    (plain,) = experiments.run("repeating", [_FIRST])
    *apart, is_identical = native.deviation(plain, checked)
    if not is_identical:
        raise ValueError(_NOT_REPEATABLE.format(Errors(*apart)))  # type: ignore[arg-type]
    if not plain.outputs:
        raise ValueError("rescue: the step gave no floating tensor to compare; let `step` return the loss")
    return checked


def _ordinary_beside(tolerance: float, error: float) -> float:
    """For an error that the check has found to be at its floor, as that of a deep model in bfloat16 is."""
    if error <= tolerance:
        return tolerance
    most = native.rescue_allowance(tolerance, math.inf)
    return most if error <= most else tolerance


class _Rescuer:
    def __init__(self, experiments: Experiments, tolerance: float | None) -> None:
        self._experiments, self._is_chosen = experiments, tolerance is not None
        self._checked = _first_look(experiments)
        self._ordinary = tolerance or native.ordinary_deviation(self._checked.report["dtype"] or "float32")
        step = experiments.step
        self._sets: Iterator[list[Sample]] = sample_sets(step.batches(), step.set_size, self._checked.is_random)
        self._seen, self._unseen = next(self._sets), next(self._sets)

    def _worst(self, repair: Repair, samples: Sequence[Sample]) -> tuple[Sample, Errors]:
        errors = [each.errors for each in self._experiments.measure(repair, samples)]
        return max(zip(samples, errors, strict=True), key=lambda each: (each[1].worst, each[1].updates))

    def _hardest_real(self) -> tuple[Sample, Errors]:
        """The samples to confirm on are looked at only if the others need no rescue. They are then seen."""
        experiments = self._experiments
        for samples in (self._seen, self._unseen):
            if real := experiments.usable([each for each in samples if not each.is_neighbour]):
                sample, errors = self._worst(_PLAIN, real)
                if not errors.within(self._ordinary):
                    if samples is self._unseen:
                        self._seen, self._unseen = [*self._seen, sample], [x for x in samples if x != sample]
                    return sample, errors
        tried = [each for each in experiments.wide if experiments.wide[each].outputs]
        return self._worst(_PLAIN, [each for each in tried if lasting_faults(experiments.wide[each])] or tried)

    def _search_for(self, hardest: Sample, tolerance: float) -> Search:
        """With casts in the narrowest dtype that can mend the sample, or else with the engine."""
        is_off = self._experiments.errors(_PLAIN, [hardest]).worst > tolerance
        checked = self._experiments.check(Plan(), hardest) if is_off else self._checked
        has_16_bits = "16" in (checked.report["dtype"] or "")
        for dtype in [*["float32"] * has_16_bits, "float64", ENGINE]:
            search = Search(self._experiments, checked, dtype)
            search.hard.append(hardest)
            if dtype == ENGINE or search.error((WHOLE,)) <= tolerance:
                break
        return search

    def _with_updates(self, search: Search, repair: Repair) -> Repair:
        """By the optimizer's own step in float32; or by the engine, where that is not enough."""
        experiments, sample = self._experiments, search.hard[0]
        if self._checked.has_narrow_weights and not repair.by_engine:
            repair = Repair(replace(repair.plan, updates=planned_updates(experiments, repair.plan, sample)))
        errors = experiments.errors(repair, [sample])
        if errors.keeps_updates or not math.isfinite(errors.worst):
            return repair
        lines = tuple(statement_at(*each).place for each in self._checked.update_sites)
        plan = replace(repair.plan, lines=tuple(dict.fromkeys(repair.plan.lines + lines)), updates=())
        return Repair(plan, by_engine=True) if lines else repair

    def _plan(self, search: Search, allowed: float, aim: float) -> tuple[Repair, float]:
        """For the samples that have been hard so far. Also returns the tolerance that it is to be held to."""
        units = () if search.error(()) <= min(aim, self._ordinary) else search.grow(aim)
        tolerance = self._ordinary if native.has_headroom(search.error(units), self._ordinary) else allowed
        repair = search.cheapest(units, tolerance, self._seen)
        if repair.by_engine and not repair.plan.lines:  # casts may do for a part what they could not for the whole
            casts = Repair(repair.plan)
            repair = casts if self._experiments.errors(casts, search.hard).worst <= tolerance else repair
        return self._with_updates(search, repair), tolerance

    def _counterexample(self, search: Search, repair: Repair, samples: list[Sample], limit: float) -> Sample | None:
        """The worst sample beyond the limit. A neighbour that the widest repair leaves as bad is taken out."""
        while others := [each for each in samples if each not in search.hard]:
            sample, errors = self._worst(repair, others)
            if errors.worst <= limit and (errors.keeps_updates or sample.is_neighbour):
                return None
            if (
                not sample.is_neighbour
                or self._experiments.errors(search.repair(search.widest()), [sample]).worst <= limit
            ):
                return sample
            samples.remove(sample)
        return None

    def _hold(self, search: Search, allowed: float) -> tuple[Repair, float, bool]:
        """Searches again with each sample on which the plan fails. The flag says that the last plan was confirmed."""
        experiments = self._experiments
        self._seen = experiments.usable(self._seen)
        aim = allowed
        for _ in range(_MOST_ROUNDS):
            repair, tolerance = self._plan(search, allowed, aim)
            left = experiments.errors(repair, search.hard)
            if left.worst > tolerance and search.error(search.widest()) <= native.tolerance_below(aim):
                aim = native.tolerance_below(aim)  # the plan was at the edge, and a wider one will do
                continue
            if not left.within(tolerance):
                break
            failed = self._counterexample(search, repair, self._seen, native.rescue_aim(tolerance, left.worst))
            if failed is None:
                self._unseen = experiments.usable(self._unseen or next(self._sets))
                if (failed := self._counterexample(search, repair, self._unseen, tolerance)) is None:
                    return repair, tolerance, True
                self._seen, self._unseen = self._seen + self._unseen, []
            search.hard.append(failed)
        return repair, tolerance, False

    def _has_lesser_fault(self, checked: Outcome, sample: Sample, before: Errors) -> bool:
        """One that is within the tolerance in one step and adds up over many. It may lower the tolerance."""
        is_found = any("gradient" in each.reached for each in findings_of(checked))
        if is_found and not self._is_chosen:
            lower = native.tolerance_below(before.worst)
            if native.has_headroom(self._search_for(sample, lower).error((WHOLE,)), lower):
                self._ordinary = lower
                return True
        return checked.has_narrow_weights and bool(planned_updates(self._experiments, Plan(), sample))

    def conclude(self, out: pathlib.Path) -> Rescue:
        experiments = self._experiments
        hardest, before = self._hardest_real()
        checked = self._checked if before.worst <= self._ordinary else experiments.check(Plan(), hardest)
        findings = findings_of(checked)
        lasting = tuple(each for each in findings if each.wide_run_shares_it)
        if not lasting and lasting_faults(experiments.wide[hardest]):
            experiments.widen_reference(hardest)
            lasting, before = lasting_faults(experiments.wide[hardest]), experiments.errors(_PLAIN, [hardest])
        wide = experiments.wide[hardest]
        result = Rescue("not needed", None, before, before, self._ordinary, experiments.trials, findings)
        result = replace(result, has_update=bool(checked.weights_before))
        if lasting:
            return replace(result, outcome="beyond precision", findings=lasting)
        if not self._is_chosen and not any(set(each.reached) - {"weight"} for each in findings):
            base, self._ordinary = self._ordinary, _ordinary_beside(self._ordinary, before.worst)
            if self._ordinary > base and self._hardest_real()[1].worst > self._ordinary:
                self._ordinary = base  # another batch has a real fault, and is now among the seen
                return self.conclude(out)
            result = replace(result, tolerance=self._ordinary)
        if before.within(self._ordinary) and not self._has_lesser_fault(checked, hardest, before):
            missed = tuple(checked.report["missed"] or wide.report["missed"])
            batches = len({each.batch for each in experiments.wide})
            outcome: Any = "not confirmed" if missed else "not needed"
            return replace(result, outcome=outcome, trials=experiments.trials, missed=missed, searched_on=batches)

        is_final = self._is_chosen or before.worst <= self._ordinary
        allowed = self._ordinary if is_final else native.rescue_allowance(self._ordinary, before.worst)
        search = self._search_for(hardest, allowed)
        repair, tolerance, holds = self._hold(search, allowed)
        tried = [*search.hard, *self._seen, *self._unseen] if holds else search.hard
        after = experiments.errors(repair, tried)
        if lasting := tuple(each for sample in tried for each in lasting_faults(experiments.wide[sample])):
            result, holds = replace(result, findings=lasting), False  # no plan mends that batch
        result = replace(result, outcome="rescued" if holds else "not confirmed", tolerance=tolerance)
        if repair == _PLAIN or not (holds or after.worst < before.worst or after.updates < before.updates):
            return replace(result, outcome="not confirmed", trials=experiments.trials)
        result = replace(result, plan=repair.plan, after=after, file=repair.plan._publish(out / "plan.yaml"))
        result = self._with_costs(result, search, repair)
        if holds:
            result = self._with_evidence(result, search, repair)
        return replace(result, trials=experiments.trials)

    def _with_costs(self, result: Rescue, search: Search, repair: Repair) -> Rescue:
        experiments, sample = self._experiments, search.hard[0]
        plain_bytes, plain_seconds = experiments.cost(_PLAIN, sample)
        by_engine = Repair(repair.plan, by_engine=True)
        (fixed,) = experiments.measure(by_engine, [sample])
        if repair.by_engine or fixed.errors.within(max(result.tolerance, result.after.worst)):
            calls = fixed.checked_calls / experiments.wide[sample].report["coverage"]["checked"]
            result = replace(
                result,
                widened_calls=calls if repair.plan.modules or repair.plan.lines else 0.0,
                engine_cost=experiments.cost(by_engine, sample)[1] / plain_seconds,
            )
        if repair.by_engine:
            return result
        own_bytes, seconds = experiments.cost(repair, sample)
        result = replace(result, casts_cost=seconds / plain_seconds)
        if plain_bytes and search.dtype != ENGINE:
            whole_bytes = experiments.measure(search.repair((WHOLE,)), [sample])[0].bytes
            result = replace(result, bytes_cost=own_bytes / plain_bytes, all_wide_bytes_cost=whole_bytes / plain_bytes)
        return result

    def _with_evidence(self, result: Rescue, search: Search, repair: Repair) -> Rescue:
        seen = {each.batch for each in self._seen}
        new = {each.batch for each in self._unseen if not each.is_neighbour} - seen
        result = replace(result, searched_on=len(seen), confirmed_on=len(new), neighbours=len(self._unseen) - len(new))
        if repair.by_engine or not repair.plan.modules:
            return result
        margins = self._experiments.margins(replace(repair.plan, updates=()), self._seen)
        wide = "float32" if search.dtype == ENGINE else search.dtype
        change = source_change(
            self._experiments, search.statements, wide, self._unseen or search.hard, result.tolerance
        )
        return replace(result, margin=next(iter(margins), None), source_change=change)


def rescue_step(step: Step, tolerance: float | None, out: Path, quiet: bool) -> Rescue:
    if tolerance is not None:
        require_tolerance(tolerance)
    folder = writable_folder(out)
    with (
        scratch_folder() as scratch,
        tqdm(desc="freebench rescue", unit=" trials", leave=False, disable=quiet or None) as progress,
    ):
        result = _Rescuer(Experiments(step, scratch, progress), tolerance).conclude(folder)
    if not quiet:
        print_text(result.summary())
    return result


def rescue(
    model: torch.nn.Module,
    batch: Any = None,
    *,
    batches: Iterable[Any] | None = None,
    step: Callable[[Any, Any], Any] | None = None,
    tolerance: float | None = None,
    out: Path = "freebench-out",
    quiet: bool = False,
) -> Rescue:
    """Find a cheap plan that brings a step close to the same step run wholly wide, and confirm it on unseen batches.

    The model, the generators and whatever else the step can reach, such as its optimizer, scheduler and scaler, are
    left as they were.

    Args:
        model: The model, in the dtype and the mode that it is trained or served in.
        batch: One batch. A DataLoader or an iterator is taken as `batches`.
        batches: Up to 8 are taken: half to search on, and half to confirm on. Where there are fewer, other dropout
            seeds and neighbours of the given batches make up the number.
        step: `step(model, batch)` returns the outputs or the loss, and may call backward and an optimizer. By default
            it is `model(**batch)` for a dict, `model(*batch)` for a tuple and `model(batch)` otherwise. If it calls no
            backward and its result holds a scalar loss, backward follows.
        tolerance: The relative error allowed in each output, the loss and each gradient. By default it is the dtype's.
        out: The folder for plan.yaml.
        quiet: Print neither progress nor the summary.
    """
    return rescue_step(ModelStep(model, batch, step, batches), tolerance, out, quiet)
