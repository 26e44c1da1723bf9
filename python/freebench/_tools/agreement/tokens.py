"""The gap between two sets of log-probabilities, in the units of reinforcement learning."""

from dataclasses import dataclass, field
from typing import Any

import numpy
from numpy.typing import NDArray


@dataclass(frozen=True)
class TokenGap:
    """The second run's log-probabilities less the first's. Each figure is of the programs, of the part that rounding
    explains, and of the part that it does not."""

    mean: tuple[float, float, float]
    """Of the differences' sizes."""
    largest: tuple[float, float, float]
    least_ratio: tuple[float, float, float]
    """Of the importance ratios, like the next."""
    largest_ratio: tuple[float, float, float]
    kl: tuple[float, float, float]
    """From the first to the second, if the first has drawn the tokens: the mean of ratio - 1 - log(ratio)."""
    differences: tuple[float, ...] = field(repr=False)
    """For each token, like the next."""
    unexplained: tuple[float, ...] = field(repr=False)

    @staticmethod
    def of(real: NDArray[Any], wide: NDArray[Any]) -> "TokenGap":
        with numpy.errstate(all="ignore"):
            parts = numpy.stack([real, real - wide, wide])
            figures = abs(parts).mean(1), abs(parts).max(1), numpy.exp(parts.min(1)), numpy.exp(parts.max(1))
            kl = (numpy.expm1(parts) - parts).mean(1)
        mean, largest, least_ratio, largest_ratio, kl_parts, *by_token = (
            tuple(each.tolist()) for each in (*figures, kl, real, wide)
        )
        return TokenGap(mean, largest, least_ratio, largest_ratio, kl_parts, *by_token)

    def sentences(self, name: str) -> list[str]:
        worst = int(numpy.nan_to_num(numpy.abs(self.differences), nan=numpy.inf).argmax())
        openings = (
            f"{name}, over {len(self.differences)} tokens, of which number {worst} is furthest apart",
            "What rounding explains of that",
            "What it does not",
        )
        return [
            f"{opening}: a mean difference of {self.mean[part]:.2g} and at most {self.largest[part]:.2g}, importance "
            f"ratios from {self.least_ratio[part]:.4g} to {self.largest_ratio[part]:.4g}, "
            f"and a KL of {self.kl[part]:.2g}."
            for part, opening in enumerate(openings)
        ]
