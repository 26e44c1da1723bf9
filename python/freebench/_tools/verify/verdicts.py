"""The verdict on one call. docs/verify.md states the rule."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from freebench._engine import native

from .inputs import Inputs
from .operators import Function, Skip, is_arbitrary
from .runs import Results, as_reference, on_device

STATUSES = ("SKIP", "pass", "warning", "error")
"""In msprobe's spelling. A call has the last one that any of its results has."""
STAGES = ("forward", "backward")
_PROBES = 4


@dataclass(frozen=True)
class Row:
    """One result, or why a stage has none."""

    stage: str
    status: str
    message: str = ""
    index: int = 0
    error: float | None = None
    dtypes: list[str] = field(default_factory=lambda: ["", ""])
    """The reference's, and the device's."""
    shape: list[int] | None = None
    columns: list[float] = field(default_factory=list)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _failure(stage: str, error: Exception) -> Row:
    if isinstance(error, NotImplementedError | torch.OutOfMemoryError):
        return Row(stage, "SKIP", f"the device cannot run it ({first_line(error)})")
    return Row(stage, "error", f"it fails on the device ({first_line(error)})")


class _Judge:
    def __init__(self, function: Function, inputs: Inputs, actual: Results, reference: Results) -> None:
        self._function, self._inputs, self._actual, self._reference = function, inputs, actual, reference
        tensors = [*(each.values for each in inputs.operands), *actual.forward]
        floating = [each for each in tensors if each is not None and each.is_floating_point()]
        self._coarsest = max(floating, key=lambda each: torch.finfo(each.dtype).eps, default=None)

    @functools.cached_property
    def _probes(self) -> list[Results]:
        """The reference, on inputs that have moved by one rounding."""
        if self._coarsest is None:
            return []
        try:
            return [as_reference(self._function, self._inputs, (self._coarsest, seed)) for seed in range(_PROBES)]
        except RuntimeError:  # they have left its domain
            return []

    def rows(self, stage: str) -> list[Row]:
        pairs = zip(getattr(self._actual, stage), getattr(self._reference, stage), strict=False)
        return [
            self._row(stage, index, torch.zeros_like(wide) if actual is None else actual, wide)
            for index, (actual, wide) in enumerate(pairs)
            if wide is not None and not wide.is_complex() and (actual is not None or stage == "backward")
        ]

    def _row(self, stage: str, index: int, actual: torch.Tensor, wide: torch.Tensor) -> Row:
        row = functools.partial(
            Row, stage, index=index, dtypes=[str(wide.dtype), str(actual.dtype)], shape=[*actual.shape]
        )
        if is_arbitrary(self._inputs.api, stage, index):
            return row("SKIP", "each kernel may choose its own")
        if actual.shape != wide.shape:
            if self._inputs.are_drawn or any(getattr(each, stage)[index].shape != wide.shape for each in self._probes):
                return row("SKIP", "its shape depends on how the inputs are rounded")
            return row("error", f"its shape is {[*actual.shape]}, and the reference's {[*wide.shape]}")
        like = self._coarsest if actual.is_floating_point() and self._coarsest is not None else actual
        is_cast_back = stage == "backward" and like.dtype == self._actual.autocast
        judged = actual.to(like.dtype) if is_cast_back else actual
        error = native.result_error(judged, wide)
        row = functools.partial(row, error=error, columns=native.checker_columns(actual, wide))
        if error <= native.verification_limits(like, 0)[0]:
            return row("pass")
        others = [getattr(each, stage)[index] for each in self._probes if index < len(getattr(each, stage))]
        others = [each for each in others if each.shape == wide.shape]
        if others and wide.is_floating_point() and not wide.any():  # its terms cancel, so a probe gives the scale
            wide = others.pop()
            row = functools.partial(row, error=(error := native.result_error(judged, wide)))
        moved = max((native.movement(each, wide, like) for each in others), default=0.0)
        warning, wrong = native.verification_limits(like, moved)
        if error == float("inf") and not wide.any():
            return row("error", "values where the reference has only zeros")
        if error == float("inf"):
            return row("error", "a NaN or an infinity where the reference has none, or the reverse")
        said = f"relative error {error:.2g}" if actual.is_floating_point() else f"{error:.2%} of the values differ"
        if error <= warning:
            return row("pass", f"{said}, but one rounding of the inputs moves the reference by {moved:.2g}")
        return (
            row("error", f"{said}, above the limit {wrong:.2g}")
            if error > wrong
            else row("warning", f"{said}, near the limit {wrong:.2g}")
        )


def _with_mask_of(actual: Results, inputs: Inputs) -> tuple[Function, list[Row]]:
    """A dropout that drops what the device has dropped, and an error if that is too much or too little."""
    x, y, rate = inputs.operands[0].values, actual.forward[0], float(inputs.argument(1, "p", 0.5))
    assert y is not None
    is_dropped = (y == 0) & (x != 0)
    dropped, count = int(is_dropped.sum()), int(x.count_nonzero())

    def dropout(wide: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return wide.masked_fill(is_dropped, 0) / (1 - rate)

    if native.is_likely_dropout(dropped, count, rate):
        return dropout, []
    return dropout, [Row("forward", "error", f"it dropped {dropped} of {count} values at the rate {rate}")]


def verdict(function: Function, inputs: Inputs, device: torch.device) -> list[Row]:
    """Raises Skip. The reference goes first: it refuses what is unsafe, and indices that would spoil a device."""
    state = torch.get_rng_state()
    try:
        reference = as_reference(function, inputs)
    except NotImplementedError:
        raise Skip("it has no float64 kernel on the CPU; register_reference gives it one") from None
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise Skip(
            f"the reference refuses {'drawn' if inputs.are_drawn else 'its'} inputs ({first_line(error)})"
        ) from None
    is_random = not torch.equal(state, torch.get_rng_state())
    if is_random and inputs.api.rstrip("_") != "dropout":
        raise Skip("it draws random numbers")
    try:
        actual = on_device(function, inputs, device)
    except Exception as error:
        return [_failure("forward", error)]
    rows: list[Row] = []
    if is_random:
        function, rows = _with_mask_of(actual, inputs)
        reference = as_reference(function, inputs)
        if any(
            each is not None and each.numel() and not inputs.operands[0].values.all() for each in reference.backward
        ):
            reference = Results(reference.forward, [], Skip("zeros in the input hide a part of the mask"))
    judge = _Judge(function, inputs, actual, reference)
    rows += judge.rows("forward")
    if not rows:
        raise Skip("it returns no real tensor")
    if reference.backward_failure:
        return [
            *rows,
            Row("backward", "SKIP", f"the reference has no gradient ({first_line(reference.backward_failure)})"),
        ]
    return rows + (
        [_failure("backward", actual.backward_failure)] if actual.backward_failure else judge.rows("backward")
    )
