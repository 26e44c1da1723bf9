"""Runs the trials of a rescue, each only once."""

import dataclasses
import math
import pathlib
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from freebench._capture.fuzzing.margins import Margin, read_margins
from freebench._capture.trials.model_step import Step
from freebench._capture.trials.samples import Sample
from freebench._capture.trials.trial import Outcome, Trial
from freebench._core.plans.plan import WHOLE_MODEL, Plan, PlannedModule
from freebench._core.report.results import ErrorShare, Finding, read_accuracy, read_finding
from freebench._core.scratch import scratch_folder
from freebench._engine import native

from .result import Errors
from .units import Site

FAILED = Errors(math.inf, math.inf, math.inf, keeps_updates=False)
_SECONDS_FOR_TIMING = 1.0
_MOST_TIMINGS = 5
_FIX: dict[str, object] = {"handler": "fix"}


class Repair(NamedTuple):
    plan: Plan = Plan()
    by_engine: bool = False


class Measured(NamedTuple):
    errors: Errors
    bytes: int = 0
    seconds: float = math.inf
    checked_calls: int = 0


class MarginSurvey(Trial):
    def keep_outputs(self, _output: object) -> None:
        if self.ran_backward:
            self.stop()

    def outcome(self) -> Outcome:
        outcome = super().outcome()
        outcome.survey["margins"] = read_margins(self.run) if self.run else []
        return outcome


def findings_of(outcome: Outcome, which: str = "findings") -> tuple[Finding, ...]:
    return tuple(map(read_finding, outcome.report[which]))


def lasting_faults(wide: Outcome) -> tuple[Finding, ...]:
    return tuple(each for each in findings_of(wide) if math.isinf(each.error))


def shares_in(checked: Outcome) -> tuple[ErrorShare, ...]:
    return next((read_accuracy(each).shares for each in checked.report["accuracy"]), ())


def blamed_in(checked: Outcome) -> list[list[Site]]:
    """Ever more sites: the worst finding's, those of all findings, and those with the largest shares of the error."""
    suspects = findings_of(checked) or [each for each in findings_of(checked, "notes") if not each.wide_run_shares_it]
    shares = shares_in(checked)
    worst: list[Site] = [*(suspects[0].path if suspects else shares[:1])]
    found: list[Site] = [step for finding in suspects for step in finding.path]
    return [worst, found or worst, [*found, *(each for each in shares if each.share > shares[0].share / 10)]]


class Experiments:
    def __init__(self, step: Step, scratch: pathlib.Path, progress: "tqdm[Any]") -> None:
        self.step, self._scratch, self._progress = step, scratch, progress
        self.trials = 0
        self.wide: dict[Sample, Outcome] = {}
        self._measured: dict[tuple[Repair, Sample], Measured] = {}
        self._checked: dict[tuple[Plan, Sample], Outcome] = {}
        self._margins: dict[tuple[Plan, Sample], list[Margin]] = {}
        self._seconds_to_start = 0.0
        self._reference = Repair()

    def _run(
        self, kind: type[Trial], samples: Sequence[Sample], repair: Repair, settings: dict[str, object], **more: Any
    ) -> list[Outcome]:
        with scratch_folder(self._scratch) as out:
            if repair.by_engine:
                repair.plan.save(draft := self._scratch / "plan.yaml")
                settings = settings | {"plan": str(draft)}
            engine = {"out": str(out), "reproducer_size": 1, **settings} if settings else None
            casts = None if repair.by_engine or repair.plan == Plan() else dataclasses.astuple(repair.plan)
            return self.step.run(kind, samples, settings=engine, casts=casts, **more)

    def run(
        self,
        what: str,
        samples: Sequence[Sample],
        repair: Repair = Repair(),  # noqa: B008
        kind: type[Trial] = Trial,
        settings: dict[str, object] | None = None,
        **more: Any,
    ) -> list[Outcome]:
        """One trial is one way to run the step, on however many samples."""
        self._progress.set_postfix_str(what)
        began = time.perf_counter()
        self.trials += 1
        outcomes = self._run(kind, samples, repair, settings or {}, **more)
        self._seconds_to_start = time.perf_counter() - began - sum(each.seconds for each in outcomes)
        self._progress.update()
        return outcomes

    def attempt(self, what: str, samples: Sequence[Sample], *args: Any, **kwargs: Any) -> list[Outcome]:
        """The program may refuse a dtype or a neighbour. Each sample then has an empty outcome."""
        try:
            return self.run(what, samples, *args, **kwargs)
        except Exception as error:
            if isinstance(error.__cause__, KeyboardInterrupt):
                raise
            return [Outcome() for _ in samples]

    def usable(self, samples: Sequence[Sample]) -> list[Sample]:
        """Those that have a wide run to compare with. A neighbour that no precision can compute is no real batch,
        and one that gives the very results of its source is no other."""
        for are_neighbours, run in ((False, self.run), (True, self.attempt)):
            if new := [each for each in samples if each not in self.wide and each.is_neighbour == are_neighbours]:
                self.wide |= zip(new, run("running all wide", new, self._reference, settings=_FIX), strict=True)

        present = [each for each in samples if self.wide[each].outputs]
        return [each for each in present if not each.is_neighbour or self._is_news(each)]

    def _is_news(self, neighbour: Sample) -> bool:
        own, source = self.wide[neighbour], self.wide.get(Sample(neighbour.batch))
        return not lasting_faults(own) and not (source and native.deviation(own, source)[-1])

    def widen_reference(self, sample: Sample) -> None:
        """Fix mode leaves each tensor its dtype, which may not hold some value. If casts to float64 get past that on
        this sample, all wide runs use them from now on."""
        reference = Repair(Plan((PlannedModule(WHOLE_MODEL, "float64"),)))
        (wide,) = self.attempt("running in float64", [sample], reference, settings=_FIX)
        if wide.outputs and not lasting_faults(wide):
            self._reference, self.wide = reference, {sample: wide}
            self._measured.clear()

    def keep(self, repair: Repair, sample: Sample, outcome: Outcome) -> None:
        errors = Errors(*native.deviation(outcome, self.wide[sample])[:-1]) if outcome.outputs else FAILED
        calls = outcome.report["coverage"]["checked"] if outcome.report else 0
        self._measured[repair, sample] = Measured(errors, outcome.bytes, outcome.seconds, calls)

    def measure(self, repair: Repair, samples: Sequence[Sample]) -> list[Measured]:
        if new := [each for each in samples if (repair, each) not in self._measured]:
            what = f"{len(repair.plan.modules) + len(repair.plan.lines)} kept wide"
            run = self.run if repair == Repair() else self.attempt
            for sample, outcome in zip(new, run(what, new, repair), strict=True):
                self.keep(repair, sample, outcome)
        return [self._measured[repair, each] for each in samples]

    def errors(self, repair: Repair, samples: Sequence[Sample]) -> Errors:
        return Errors.worst_of([each.errors for each in self.measure(repair, samples)])

    def check(self, plan: Plan, sample: Sample) -> Outcome:
        """Blame by replay, for the error that the plan leaves."""
        if (plan, sample) not in self._checked:
            settings: dict[str, object] = {"handler": "check", "explain": True}
            outcomes = self.run("checking", [sample], Repair(plan), settings=settings, notes_returns=True)
            self._checked[plan, sample] = outcomes[0]
        return self._checked[plan, sample]

    def margins(self, plan: Plan, samples: Sequence[Sample]) -> list[Margin]:
        """Least first."""
        if new := [each for each in samples if (plan, each) not in self._margins]:
            settings = {"handler": "margins", "perturb": "no_change", "stage": "forward"}
            outcomes = self.attempt("measuring margins", new, Repair(plan), MarginSurvey, settings)
            for sample, outcome in zip(new, outcomes, strict=True):
                self._margins[plan, sample] = [Margin(**each) for each in outcome.survey.get("margins", ())]
        return sorted(
            (each for sample in samples for each in self._margins[plan, sample]), key=lambda each: each.factor
        )

    def cost(self, repair: Repair, sample: Sample) -> tuple[float, float]:
        """Bytes, and the best of as many timings as are quickly had. Those repeats are for the clock alone."""
        (first,) = self.measure(repair, [sample])
        times, deadline = [first.seconds], time.perf_counter() + _SECONDS_FOR_TIMING - self._seconds_to_start
        while first.errors != FAILED and len(times) < _MOST_TIMINGS and time.perf_counter() + first.seconds < deadline:
            times.append(self._run(Trial, [sample], repair, {})[0].seconds)
        return first.bytes, min(times)
