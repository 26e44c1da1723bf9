"""The difference between two recorded tensors, by the best means that both records have."""

import math
from dataclasses import dataclass, field

from freebench._core.dumps import BadTensor, Dump, Tensor, module_path
from freebench._engine import native

_INTERCHANGEABLE = {"float16", "bfloat16", "float32", "float64"}


@dataclass(frozen=True)
class Row:
    result: str
    """One of "same", "pass", "warning", "fail", "not compared", "bad file", "only in A" and "only in B"."""
    error: float | None = None
    measures: dict[str, float] = field(default_factory=dict)
    note: str = ""


def _ordinary(*tensors: Tensor) -> float:
    return max(
        native.ordinary_deviation(each.dtype if each.dtype in _INTERCHANGEABLE else "float32") for each in tensors
    )


def _row(found: native.Difference, failing: str, tensors: tuple[Tensor, Tensor], note: str) -> Row:
    passing = "warning" if found.error > _ordinary(*tensors) else "pass" if found.error else "same"
    return Row(failing if found.fails else passing, found.error, found.measures, note)


def _of_values(dumps: tuple[Dump, Dump], a: Tensor, b: Tensor, may_be_turned: bool) -> native.Difference:
    x, y = dumps[0].load(a), dumps[1].load(b)
    ways = [each for each in (y, *([y.T] if may_be_turned else [])) if each.shape == x.shape]
    return min((native.compare_tensors(x, each) for each in ways), key=lambda each: each.error)


def difference(dumps: tuple[Dump, Dump], call: str, a: Tensor | None, b: Tensor | None) -> Row:
    if a is None or b is None:
        return Row("only in A" if b is None else "only in B")
    # For a function's backward, freebench records the gradients of its arguments, and msprobe what its last autograd
    # node gives. Those are the same, or transposed, only if it has no other node that computes.
    is_backward = ".backward" in call and a.slot.startswith("output") and module_path(call) is None
    if not is_backward or dumps[0].is_ours == dumps[1].is_ours:
        return _of(dumps, a, b, may_be_turned=False)
    row = _of(dumps, a, b, may_be_turned=len(b.shape) == 2)
    if not row.error or row.error <= _ordinary(a, b):
        return row
    return Row("not compared", None, row.measures, "msprobe may have recorded a part of this backward")


def _of(dumps: tuple[Dump, Dump], a: Tensor, b: Tensor, may_be_turned: bool) -> Row:
    if a.shape != b.shape and not (may_be_turned and a.shape == b.shape[::-1]):
        return Row("fail", math.inf, note=f"the shapes are {list(a.shape)} and {list(b.shape)}")
    note = "" if a.dtype == b.dtype or {a.dtype, b.dtype} <= _INTERCHANGEABLE else "the dtypes differ"
    if a.file and b.file:
        try:
            found = _of_values(dumps, a, b, may_be_turned)
        except (BadTensor, ValueError, RuntimeError) as error:
            return Row("bad file", note=str(error).partition("\n")[0])
        return _row(found, "fail", (a, b), note)
    row = Row("not compared", note="no values were recorded")
    if a.statistics and b.statistics:
        found = native.compare_statistics(list(a.statistics), list(b.statistics), a.size)
        row = _row(found, "warning", (a, b), note)
    if not (a.checksum and b.checksum and a.dtype == b.dtype) or may_be_turned:
        return row
    if a.checksum == b.checksum:
        return Row("same", 0.0, row.measures)
    if row.error is None or (native.is_summing_error(row.error) and dumps[0].is_ours and dumps[1].is_ours):
        return Row(
            "fail", math.inf, row.measures, "the checksums differ" + ", as if in another order" * bool(a.statistics)
        )
    return Row("fail", max(row.error, math.ulp(1)), row.measures, "the checksums differ")
