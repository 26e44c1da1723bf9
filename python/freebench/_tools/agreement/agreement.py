"""`same` and `isolated`, and what they return."""

import functools
import os
import pathlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from freebench._capture.host import Host
from freebench._capture.programs import Programs
from freebench._capture.run import Run
from freebench._core.messages import print_text
from freebench._core.models import Models
from freebench._core.nests import fresh_copies
from freebench._core.options import Path, updated
from freebench._core.report.display import Summarised
from freebench._core.report.results import Coverage, Finding
from freebench._engine import native

from . import across_runs, draws
from .tokens import TokenGap


@dataclass(frozen=True, repr=False)
class Agreement(Summarised):
    """What `same` or `isolated` found. Printing it gives the summary."""

    verdict: str
    """Of `same`: "identical", "rounding" or "different", and of two traces also "unknown".
    Of `isolated`: "isolated" or "leaks"."""
    distance: float
    """Relative, of the result that is furthest apart."""
    wide_distance: float
    """The same in the wide run; 0 if that is within its own rounding."""
    findings: list[Finding]
    notes: list[Finding]
    """For "rounding": the first call that gives other bits."""
    remarks: tuple[str, ...]
    coverage: Coverage
    _summary: str = field(repr=False)
    _missed: tuple[str, ...] = field(default=(), repr=False)
    log_probabilities: dict[str, TokenGap] = field(default_factory=dict)
    """Of two traces, by the name under which they were kept."""

    @property
    def holds(self) -> bool:
        """Where the twins could not follow, only equal bits show that it does."""
        return self.verdict in ("identical", "rounding", "isolated") and not (self._missed and self.distance)

    def summary(self) -> str:
        return self._summary


def _judged(
    work: Callable[[native.Session, Programs], None], model: Models, out: Path, quiet: bool, twin_memory: object
) -> Agreement:
    settings = {"out": out, "quiet": True, "twin_dtype": "float64", "twin_memory": twin_memory}
    options = updated(native.Options(), {name: value for name, value in settings.items() if value is not None})
    options.handler = "trace"
    with Run(options, Host(model), is_users=False) as run:
        run._session.pause()
        work(run._session, Programs(run._session))
    page = run._write_page()
    report = run._report()
    found = report["agreement"]
    distances = float(found["distance"]), float(found["wide_distance"])
    missed = tuple(report["missed"])
    summary = run.summary() + f"  this is not certain, since freebench could not check {', '.join(missed)}\n" * bool(
        missed and distances[0]
    )
    result = Agreement(
        found["verdict"], *distances, run.findings, run.notes, tuple(found["remarks"]), run.coverage, summary, missed
    )
    if not quiet:
        print_text(result.summary() + (f"  page: {page}\n" if page else ""))
    return result


def _require_callable(name: str, given: object, example: str) -> None:
    if not callable(given):
        raise ValueError(f"{name}: expected a callable, such as {example}, got {type(given).__name__}")


def _same_traces(first: pathlib.Path, second: pathlib.Path, out: Path, quiet: bool) -> Agreement:
    if pathlib.Path(out).resolve() in (first.resolve(), second.resolve()):
        raise ValueError(f"out: {out} is one of the two runs, whose files would be moved aside; name another folder")
    found = across_runs.compare(first, second)

    def work(session: native.Session, _programs: Programs) -> None:
        native.conclude(session, found.verdict, found.distance, found.wide_distance, found.remarks, found.mismatch)

    return replace(_judged(work, None, out, quiet, None), log_probabilities=found.tokens)


def same(
    first: Callable[[], object] | Path,
    second: Callable[[], object] | Path,
    *,
    model: Models = None,
    out: Path = "freebench-out",
    quiet: bool = False,
    twin_memory: int | str | None = None,
) -> Agreement:
    """Tell whether two computations are "identical", differ by "rounding", or are "different" mathematics.

    Each returns a tensor or a nest of them, and may be called twice. Both start from the caller's random state, which
    is left as it was. Or both are the folders of runs with `trace=True`; the verdict is then "unknown" if they cannot
    be compared. The keywords are those of `watch`.
    """
    if isinstance(first, str | os.PathLike) and isinstance(second, str | os.PathLike):
        return _same_traces(pathlib.Path(first), pathlib.Path(second), out, quiet)
    _require_callable("first", first, "lambda: model(x)")
    _require_callable("second", second, "lambda: model(x)")

    def work(session: native.Session, programs: Programs) -> None:
        assert callable(first)
        assert callable(second)
        native.same(session, programs.of("first", first), programs.of("second", second))

    return _judged(work, model, out, quiet, twin_memory)


def isolated(
    fn: Callable[[Any, Any], object],
    x: object,
    others: object,
    *,
    model: Models = None,
    out: Path = "freebench-out",
    quiet: bool = False,
    twin_memory: int | str | None = None,
) -> Agreement:
    """Tell whether `fn(x, others)` is "isolated" from the values of `others`, or whether it "leaks".

    `x` and `others` are tensors or nests of them, of floats or of ids. `fn` gets copies, and is called several times.
    """
    _require_callable("fn", fn, "lambda x, others: model(torch.cat([x, others]))[: len(x)]")
    if not draws.tensors_of(others):
        raise ValueError(f"others: expected a tensor with values, or a nest of them, got {type(others).__name__}")

    def work(session: native.Session, programs: Programs) -> None:
        def program(*arguments: object) -> Callable[[], list[torch.Tensor]]:
            def call() -> list[torch.Tensor]:
                return programs.of("fn", functools.partial(fn, *fresh_copies(arguments)))()

            return call

        chance = torch.Generator().manual_seed(0)
        changed = [program(x, draws.changed(others, x, size, chance)) for size in draws.SIZES]
        native.isolated(session, program(x, others), changed, program(draws.changed(x, others, 1.0, chance), others))

    return _judged(work, model, out, quiet, twin_memory)
