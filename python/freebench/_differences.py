"""The difference between two recorded tensors, by the best means that both records have."""

import math
from dataclasses import dataclass, field

from ._dumps import BadTensor, Dump, Tensor
from ._engine import native

_INTERCHANGEABLE = {"float16", "bfloat16", "float32", "float64"}
_LEAST_ERROR = math.ulp(0.0)


@dataclass(frozen=True)
class Row:
    result: str
    """One of "same", "pass", "warning", "fail", "not compared", "bad file", "only in A" and "only in B"."""
    error: float | None = None
    measures: dict[str, float] = field(default_factory=dict)
    note: str = ""


def _of_values(dumps: tuple[Dump, Dump], a: Tensor, b: Tensor, may_be_turned: bool) -> native.Difference:
    x, y = dumps[0].load(a), dumps[1].load(b)
    ways = [each for each in (y, *([y.T] if may_be_turned else [])) if each.shape == x.shape]
    return min((native.compare_tensors(x, each) for each in ways), key=lambda each: each.error)


def difference(dumps: tuple[Dump, Dump], a: Tensor | None, b: Tensor | None, is_gradient: bool) -> Row:
    if a is None or b is None:
        return Row("only in A" if b is None else "only in B")
    # msprobe gives a weight's gradient as the product's node does: transposed.
    may_be_turned = is_gradient and dumps[0].is_ours != dumps[1].is_ours and len(b.shape) == 2
    if a.shape != b.shape and not (may_be_turned and a.shape == b.shape[::-1]):
        return Row("fail", math.inf, note="the shapes differ")
    note = "" if a.dtype == b.dtype or {a.dtype, b.dtype} <= _INTERCHANGEABLE else "the dtypes differ"
    if a.file and b.file:
        try:
            found = _of_values(dumps, a, b, may_be_turned)
        except (BadTensor, ValueError, RuntimeError) as error:
            return Row("bad file", note=str(error).partition("\n")[0])
        return Row("fail" if found.fails else "pass" if found.error else "same", found.error, found.measures, note)
    row = Row("not compared", note="no values were recorded")
    if a.statistics and b.statistics:
        found = native.compare_statistics(list(a.statistics), list(b.statistics), a.size)
        row = Row("warning" if found.fails else "pass" if found.error else "same", found.error, found.measures, note)
    if not (a.checksum and b.checksum and a.dtype == b.dtype) or may_be_turned:
        return row
    if a.checksum == b.checksum:
        return Row("same", 0.0, row.measures)
    return Row("fail", max(row.error or 0, _LEAST_ERROR), row.measures, "the checksums differ")
