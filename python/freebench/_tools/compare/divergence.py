"""What a comparison of records keeps: the calls at which the runs part, and the error along the run."""

import math
from dataclasses import dataclass
from typing import Any

_MOST_POINTS = 800


@dataclass(frozen=True, order=True)
class Event:
    """A call at which the runs differ anew: the error "arises" in it, "enters" with an input, or is only "slight"."""

    step: int
    position: float
    """The share of the step's calls that came before it."""
    rank: int
    call: str
    other_call: str
    module: str
    where: str
    after: str
    """The unpaired call just before it, if there is one."""
    kind: str = ""
    tensor: str = ""
    input_error: float = 0
    output_error: float = 0
    note: str = ""
    """On that tensor."""
    has_only_statistics: bool = False
    constants: tuple[tuple[str, str], ...] = ()
    """The arguments other than tensors that differ."""

    def sentence(self) -> str:
        error = self.input_error if self.kind == "enters" else max(self.input_error, self.output_error)
        how = f" by {error:.2g}" if error < math.inf else f" ({self.note or 'in a NaN or an infinity'})"
        if self.kind == "enters":
            return f"Its {self.tensor} differs{how}, and nothing before it did by nearly as much."
        if self.kind == "slight":
            return f"Its {self.tensor} is the first that differs at all,{how}."
        inputs = "The statistics of its inputs" if self.has_only_statistics else "Its inputs"
        agree = f"agree to {self.input_error:.2g}" if self.input_error else "agree"
        start = "Its" if self.call.endswith(".debug") else f"{inputs} {agree}, and its"
        given = "".join(f" It is given {a} in A and {b} in B." for a, b in self.constants[:2])
        return f"{start} {self.tensor} differs{how}.{given}"


class Curve:
    """The largest errors along the run, in a bounded number of points."""

    def __init__(self) -> None:
        self.points: list[dict[str, Any]] = []
        self._span = 1
        self._left = 0

    def add(self, label: str, inputs: float, outputs: float) -> None:
        if self._left == 0 and len(self.points) == _MOST_POINTS:
            self.points = [self._worse(a, b) for a, b in zip(self.points[::2], self.points[1::2], strict=True)]
            self._span *= 2
        point = {"label": label, "inputs": inputs, "outputs": outputs}
        self.points.append(self._worse(self.points.pop(), point) if self._left else point)
        self._left = (self._left or self._span) - 1

    @staticmethod
    def _worse(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
        return (b if b["outputs"] > a["outputs"] else a) | {"inputs": max(a["inputs"], b["inputs"])}
