"""What `advise` found."""

import math
import pathlib
from collections.abc import Iterator
from dataclasses import dataclass

from freebench._core.plans.plan import Plan
from freebench._core.report.display import Summarised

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
    kl: float | None = None
    """For a language model, the KL divergence from the wide model's predictions, in nats for each token."""
    megabytes: float = 0.0
    """By which its weight would be smaller."""


def _percent(share: float | None) -> str:
    if share is None or math.isinf(share):
        return "-" if share is None else "inf"
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:.0%}"


@dataclass(frozen=True, repr=False)
class Advice(Summarised):
    """What `advise` found. Printing it gives the summary."""

    to: str
    tolerance: float
    modules: tuple[ModuleAdvice, ...]
    """Worst first."""
    plan: Plan
    """Empty if no set of modules was confirmed within the tolerance."""
    work: float
    """The share of the products' multiplications that the plan lowers."""
    predicted_error: float
    error: float
    """Of the output, in a run with the plan on the batches that the prediction saw."""
    remarks: tuple[str, ...]
    folder: pathlib.Path
    file: pathlib.Path | None = None
    """The plan's."""
    page: pathlib.Path | None = None
    megabytes: float = 0.0
    """By which the plan makes the weights smaller."""
    model_megabytes: float = 0.0
    predicted_kl: float | None = None
    """For a language model, the KL divergence from the wide model that is to be expected, in nats for each token."""
    kl: float | None = None
    """That in the runs which confirmed the plan."""
    most_kl: float | None = None
    """The limit that was given in place of `tolerance`."""
    perplexity: tuple[float, float] | None = None
    """In those runs: the wide model's, and that with the plan. None if the step computes no cross-entropy."""
    unseen_error: float = 0.0
    """Of the output, in those runs."""
    confirmed_on: int = 0
    """The number of batches that those runs had, none of which the prediction saw. If 0, they had a neighbour."""

    def _outcome(self) -> Iterator[str]:
        data = f"{self.confirmed_on} unseen batch{'es' * (self.confirmed_on > 1)}"
        before, after = self.model_megabytes, self.model_megabytes - self.megabytes
        yield f"the weights go from {before:.3g} MB to {after:.3g} MB"
        yield f"confirmed on {data if self.confirmed_on else 'a variation of the batch, since there was no other'}:"
        limit = f", tolerance {_percent(self.tolerance)}" * (self.most_kl is None)
        yield f"  the output is {_percent(self.unseen_error)} off (predicted {_percent(self.predicted_error)}{limit})"
        if self.kl is not None:
            limit = "" if self.most_kl is None else f", limit {self.most_kl:.2g}"
            yield f"  the KL from the wide model is {self.kl:.2g} per token (predicted {self.predicted_kl:.2g}{limit})"
        if self.perplexity is not None:
            wide, lowered = self.perplexity
            yield f"  the perplexity goes from {wide:.4g} to {lowered:.4g} ({lowered / wide - 1:+.1%})"

    def summary(self) -> str:
        """The text that is printed when `advise` ends."""
        count = len(self.plan.lowered)
        limit = f"the KL within {self.most_kl:.2g}" if self.most_kl else f"the output within {_percent(self.tolerance)}"
        lines = [f"freebench: no module can go to {self.to} and keep {limit}; try a larger limit"]
        if count:
            work = f"{self.work:.0%} of the multiplications"
            lines = [f"freebench: {count} of {len(self.modules)} modules, with {work}, can go to {self.to}"]
            lines += [f"  {each}" for each in self._outcome()]
        has_kl = self.modules[0].kl is not None
        rows = [("worst, if lowered alone", *["KL"] * has_kl, "output", "loss", "gradient", "work", "become 0")]
        for each in self.modules[:_SHOWN]:
            numbers = map(_percent, (each.error, each.loss_error, each.gradient_error, each.work, each.underflow))
            rows.append(
                (each.module + " (overflows)" * (each.overflow > 1), *[f"{each.kl or 0:.2g}"] * has_kl, *numbers)
            )
        width = max(len(row[0]) for row in rows)
        lines += [f"  {name:{width}}" + "".join(f"{cell:>10}" for cell in cells) for name, *cells in rows]
        lines += [f"  {remark}" for remark in self.remarks]
        lines.append(f"  page: {self.page}")
        if count:
            lines.append(f"  try it: freebench.apply(model, {str(self.file)!r})")
        return "\n".join(lines) + "\n"
