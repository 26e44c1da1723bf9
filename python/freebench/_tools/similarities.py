"""Compares the gradient directions of two monitored runs, and plots the result."""

import itertools
import pathlib
from dataclasses import dataclass

from freebench._core.options import Path
from freebench._core.report.display import Summarised
from freebench._engine import native

_STEPS_SHOWN = 10
_MARK = "freebench, for a comparison of gradients"
"""The folder of pictures is laid out as msprobe's, and so has no ledger."""


@dataclass(frozen=True, repr=False)
class Similarities(Summarised):
    """For one rank: the share of gradient elements whose signs agree, at each of `steps`."""

    steps: list[int]
    parameters: dict[str, list[float]]
    overall: list[float]
    first_suspect_step: int | None

    def summary(self) -> str:
        first = self.first_suspect_step
        suspect = "none is suspect" if first is None else f"step {first} is the first that is suspect"
        pairs = zip(self.steps, self.overall, strict=True)
        shares = (f"  step {step}: {share:.1%} of the signs agree\n" for step, share in pairs)
        return f"freebench: of {len(self.steps)} steps, {suspect}\n" + "".join(itertools.islice(shares, _STEPS_SHOWN))


def plot(similarities: Similarities, parameter: str | None, folder: pathlib.Path) -> None:
    """Draws one parameter or, for None, all of them behind the overall share."""
    from matplotlib.figure import Figure  # slow to import, and needed only here
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    if parameter is None:
        for shares in similarities.parameters.values():
            axes.plot(similarities.steps, shares, color="0.8", linewidth=0.7)
    shares = similarities.overall if parameter is None else similarities.parameters[parameter]
    axes.plot(similarities.steps, shares, marker=".")
    if similarities.first_suspect_step is not None:
        axes.axvline(similarities.first_suspect_step, color="tab:red", linestyle="--", label="first suspect step")
        axes.legend()
    axes.set_title(parameter or "All parameters (each in grey)", parse_math=False)
    axes.set(xlabel="step", ylabel="share of gradient signs that agree")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    file = folder / "similarities_picture" / f"{parameter or 'summary'}_similarities.png"
    file.parent.mkdir(exist_ok=True)
    names = (file.with_suffix(f".{number}.png") if number else file for number in itertools.count())
    ours = next(each for each in names if not each.exists() or _MARK.encode() in each.read_bytes())
    figure.savefig(ours, metadata={"Software": _MARK})


def compare_gradients(first: Path, second: Path, out: Path) -> dict[int, Similarities]:
    """Compare the folders of two gradient monitors, by rank. Writes a table and a plot for each into `out`."""
    ranks = {}
    for rank, (steps, parameters, overall, suspect) in native.compare_gradients(first, second, out).items():
        ranks[rank] = Similarities(steps, dict(parameters), overall, suspect)
        plot(ranks[rank], None, pathlib.Path(out, f"rank{rank}"))
    return ranks
