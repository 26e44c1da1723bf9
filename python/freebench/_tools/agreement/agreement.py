"""`same` and `isolated`, and what they return."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from freebench._capture.host import Host
from freebench._capture.run import Run
from freebench._core.messages import print_text
from freebench._core.models import Models
from freebench._core.nests import fresh_copies
from freebench._core.options import Path, updated
from freebench._core.report.results import Coverage, Finding
from freebench._engine import native

from . import draws
from .programs import Programs


@dataclass(frozen=True)
class Agreement:
    verdict: str
    """Of `same`: "identical", "rounding" or "different". Of `isolated`: "isolated" or "leaks"."""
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
    summary = run.summary() + f"  this is not certain, since the check lacks {', '.join(missed)}\n" * bool(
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


def same(
    first: Callable[[], object],
    second: Callable[[], object],
    *,
    model: Models = None,
    out: Path = "freebench-out",
    quiet: bool = False,
    twin_memory: int | str | None = None,
) -> Agreement:
    """Tell whether two computations are "identical", differ by "rounding", or are "different" mathematics.

    Each returns a tensor or a nest of them, and may be called twice. Both start from the caller's random state, which
    is left as it was. The keywords are those of `watch`.
    """
    _require_callable("first", first, "lambda: model(x)")
    _require_callable("second", second, "lambda: model(x)")

    def work(session: native.Session, programs: Programs) -> None:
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
