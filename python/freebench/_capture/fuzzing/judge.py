"""Runs one case before the engine."""

import inspect
import itertools
import math
import pathlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from freebench._capture.host import Host
from freebench._capture.programs import Programs
from freebench._capture.run import Run
from freebench._core.options import updated
from freebench._core.report.results import Finding, read_finding
from freebench._engine import native

from .case import Case
from .subject import Function, Subject

_ROUNDINGS = 8
"""Results that are no further apart than this need no twins to agree."""
_SINGULAR = 16
"""A case whose floor is this many times the usual one, and beyond the tolerance, is one that no program gets right."""


class RefusedError(Exception):
    """The function or its reference does not take this case."""


@dataclass
class Seen:
    findings: list[Finding] = field(default_factory=list)
    strength: float = 0
    """The error of the results or the gradients as a whole, in tolerances."""


class _Plain(NamedTuple):
    """What a run without the engine has done."""

    results: list[torch.Tensor]
    overrun: str | None
    written: set[str]


def _size(tensor: torch.Tensor) -> float:
    """Of its finite values."""
    return float(tensor.detach().to_dense().cpu().abs().double().nan_to_num(0, 0, 0).norm())


def _are_near(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
    def is_near(one: torch.Tensor, other: torch.Tensor) -> bool:
        if not one.is_floating_point() or not other.is_floating_point():
            return one.equal(other.to(one))
        roundoff = max(torch.finfo(each.dtype).eps for each in (one, other)) / 2
        first, second = (each.detach().cpu().double() for each in (one, other))
        return bool((first - second).where(first != second, 0).norm() <= _ROUNDINGS * roundoff * _size(second))

    return all(map(is_near, ours, theirs))


class Judge:
    def __init__(self, subject: Subject, scratch: pathlib.Path, options: dict[str, Any]) -> None:
        """`options` are those of `watch`."""
        self._subject, self._out, self._options = subject, scratch / "trial", options
        self.missed: dict[str, None] = {}
        self.checked_calls = 0
        self._works_in_place: set[str] = set()
        self._usual_floor = 0.0
        self._usual_sizes: list[float] = []

    @contextmanager
    def watching(self, handler: str = "check", keeps_twins: bool = False, **settings: object) -> Iterator[Run]:
        shutil.rmtree(self._out, ignore_errors=True)
        own = {"trace": True} if keeps_twins else self._options if handler == "check" else {}
        options = updated(native.Options(), {**own, "out": self._out, "quiet": True, "reproducer_size": 1, **settings})
        options.handler = handler
        host = Host(self._subject.model)
        host.is_silent = True
        with Run(options, host, is_users=False) as run:
            yield run

    def __call__(self, case: Case) -> Seen:
        """Raises RefusedError."""
        subject = self._subject
        if not subject.is_kernel:
            return self._stability(subject.call, case)
        is_plain, reference = (
            not case.is_stale and case.layouts == case.plain.layouts,
            subject.reference or subject.call,
        )
        theirs, _, may_write = self._plainly(reference, case.plain)
        if subject.reference and any(
            each.is_floating_point() and (each.isnan() | each.isposinf()).any() for each in theirs
        ):
            raise RefusedError("the reference's result is not finite")
        ours, overrun, written = self._plainly(subject.call, case)
        if not case.words:
            self._works_in_place = written
        if unasked := sorted(written - (may_write if subject.reference else set()) - self._works_in_place):
            return self._fault(
                f"It overwrites `{unasked[0]}`, which it does not on the given inputs.", "Write into a copy."
            )
        if overrun:
            return self._fault(f"It writes beyond the end of {overrun}.", "Mask each store by the tensor's real size.")
        if [each.shape for each in ours] != [each.shape for each in theirs]:
            shapes = [[list(each.shape) for each in results] for results in (ours, theirs)]
            return self._fault("Its results have the shapes {}, and those of the reference {}.".format(*shapes), "")
        if case.words and (subject.reference or not is_plain) and _are_near(ours, theirs):
            return Seen()
        seen = self._stability(subject.call, case) if is_plain else Seen()
        if seen.findings and subject.reference and self._stability(reference, case).findings:
            seen = Seen()  # it is the formula's
        return seen if seen.findings or (is_plain and not subject.reference) else self._agreement(reference, case)

    def _results(self, function: Function, case: Case, *laid_out: Any) -> list[torch.Tensor]:
        try:
            return self._subject.results(function, case, *laid_out)
        except Exception as error:
            raise RefusedError(type(error).__name__) from error

    def _laid_out(self, case: Case) -> tuple[Any, ...]:
        memory = self._subject.memory_for(case)
        return self._subject.laid_out(case, memory), memory

    def _plainly(self, function: Function, case: Case) -> _Plain:
        with self._subject.trying(case):
            tensors, memory = self._laid_out(case)
            results = [each.detach().clone() for each in self._results(function, case, tensors, memory)]
            pairs = zip(self._subject.names, tensors, case.tensors, strict=True)
            written = {name for name, now, given in pairs if not now.allclose(given, 0, 0, equal_nan=True)}
            return _Plain(results, memory.overrun(), written)

    def _report_of(self, run: Run) -> Any:
        report = run._report()
        self.missed |= dict.fromkeys(report["missed"])
        self.checked_calls += report["coverage"]["checked"]
        return report

    def _stability(self, function: Function, case: Case) -> Seen:
        with self._subject.trying(case):
            laid_out = self._laid_out(case)
            with self.watching() as run:
                results = self._results(function, case, *laid_out)
            self._usual_sizes = self._usual_sizes or [_size(each) for each in results]
            del results
        report = self._report_of(run)
        findings = [read_finding(each) for each in report["findings"] if each["severity"] != "low"]
        # The distance from the twins does not show what they share.
        beyond_twins = [each for each in findings if each.wide_run_shares_it or math.isinf(each.error)]
        strength = max((each.error / each.limit if each.limit else math.inf for each in beyond_twins), default=0)
        floor = max((float(each["floor"] or 0) for each in report["accuracy"]), default=0)
        self._usual_floor = self._usual_floor if case.words else floor
        if findings and strength < math.inf:
            tolerance = max((each["tolerance"] for each in report["accuracy"]), default=findings[0].limit)
            # A reference shows by itself whether a program can get the case right.
            if self._subject.reference or floor <= max(tolerance, _SINGULAR * self._usual_floor):
                strength = max(strength, self._error(function, case) / tolerance)
        return Seen(findings, strength)

    def _error(self, function: Function, case: Case) -> float:
        """Of the worst result or gradient. One that the change has made vanish keeps few digits and does no harm,
        so its error is held against the size that it has on the given inputs."""
        errors = [0.0]
        with self._subject.trying(case):
            laid_out = self._laid_out(case)
            with self.watching(keeps_twins=True) as run:
                results = self._results(function, case, *laid_out)
                run._session.pause()
                for each, usual in zip(
                    results, itertools.chain(self._usual_sizes, itertools.repeat(0.0)), strict=False
                ):
                    real, wide = (native.values_of(run._session, each, is_twin) for is_twin in (False, True))
                    if real is not None and wide is not None and (size := max(usual, _size(torch.from_numpy(wide)))):
                        errors.append(_size(torch.from_numpy(real) - torch.from_numpy(wide)) / size)
        return max(errors)

    def _agreement(self, reference: Function, case: Case) -> Seen:
        def program(function: Function, own: Case) -> Any:
            def call() -> list[torch.Tensor]:
                return self._results(function, own, *waiting.pop())

            waiting = [self._laid_out(own), self._laid_out(own)]
            return call

        with self._subject.trying(case):
            first, second = program(reference, case.plain), program(self._subject.call, case)
            try:
                with self.watching("trace", twin_dtype="float64") as run:
                    run._session.pause()
                    programs = Programs(run._session)
                    native.same(run._session, programs.of("the reference", first), programs.of("the function", second))
            except ValueError as error:
                raise RefusedError(str(error)) from error
        report = self._report_of(run)
        if report["agreement"]["verdict"] != "different":
            return Seen()
        gap = float(report["agreement"]["wide_distance"])
        apart = f"are {100 * gap:.2g}% from" if gap < math.inf else "are not finite, unlike"
        others = "of the reference" if self._subject.reference else "that plain tensors of the same values give"
        evidence = f"Without rounding, its results or gradients {apart} those {others}. "
        advice = "More precision will not help: see what the code assumes of these inputs."
        first_call = evidence + "This is the first call whose values only one of the two computes."
        findings = [replace(read_finding(each), evidence=first_call, advice=advice) for each in report["findings"]]
        return Seen(findings, math.inf) if findings else self._fault(evidence.strip(), advice)

    def _fault(self, evidence: str, advice: str) -> Seen:
        """One that no call shows is put at the function's first line."""
        function = self._subject.function
        code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
        file, line = (code.co_filename, code.co_firstlineno) if code else ("", 0)
        finding = Finding(
            kind="mismatch", severity="high", api=getattr(function, "__name__", type(function).__name__),
            stage="forward", module="", file=file, line=line, error=math.inf, limit=0, count=1, step=0, rank=0,
            dtype="", shape=(), input="", evidence=evidence, advice=advice, path=(), reached=("output",),
            wide_run_shares_it=True, layer="", reproducer="",
        )  # fmt: skip
        return Seen([finding], math.inf)
