"""What a verification prints and writes."""

import collections
import dataclasses
import math
import pathlib
from collections.abc import Iterator
from typing import Any

from freebench._core.report import page
from freebench._core.report.results import finite
from freebench._core.report.tables import write_table

from .journal import Journal, Verdict
from .verdicts import STAGES, STATUSES

_RESULT_COLUMNS = ["API name", "Forward Test Success", "Backward Test Success", "Message"]
# In the order of freebench::compare::CheckerColumns.
_MEASURES = [
    *("余弦相似度", "最大绝对误差", "双百指标", "双千指标", "双万指标", "二进制一致错误率", "误差均衡性", "均方根误差"),
    *("小值域错误占比", "相对误差最大值", "相对误差平均值", "inf/nan错误率", "相对误差错误率", "绝对误差错误率"),
    *("ULP误差最大值", "ULP误差平均值", "ULP误差大于阈值占比"),
]
_DETAIL_COLUMNS = ["API Name", "Bench Dtype", "DEVICE Dtype", "Shape", *_MEASURES, "Status", "Message"]
_MOST_CALLS, _MOST_PRINTED = 2000, 12


@dataclasses.dataclass
class _Api:
    api: str
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    status: str = "SKIP"
    error: float | None = None
    reason: str = ""
    """Of its worst call, as are the next two."""
    call: str = ""
    where: str = ""


def _result_row(verdict: Verdict) -> list[str]:
    rows = [verdict.worst(stage) for stage in STAGES]
    messages = [f"{each.stage}: {each.message}" for each in rows if each and each.message]
    return [verdict.call, *(each.status if each else "" for each in rows), "; ".join(messages)]


def _detail_rows(verdict: Verdict) -> Iterator[list[object]]:
    for row in verdict.rows:
        measures = ["" if math.isnan(each) else each for each in row.columns or [math.nan] * len(_MEASURES)]
        name = f"{verdict.call}.{row.stage}.output.{row.index}"
        yield [name, *row.dtypes, "" if row.shape is None else tuple(row.shape), *measures, row.status, row.message]


class Verification:
    def __init__(self, journal: Journal, device: str, warnings: list[str], out: pathlib.Path, is_whole: bool) -> None:
        """Writes the tables and the page."""
        self.counts: collections.Counter[str] = collections.Counter()
        self._device, self._warnings, self.is_whole = device, warnings, is_whole
        self._skipped: collections.Counter[str] = collections.Counter()
        self._backward = self._drawn = 0
        self._apis: dict[str, _Api] = {}
        self._calls: list[dict[str, object]] = []
        for verdict in journal:
            self._count(verdict)
        file = out / f"accuracy_checking_result_{journal.stamp}.csv"
        self.table = write_table(file, _RESULT_COLUMNS, map(_result_row, journal))
        details = (row for verdict in journal for row in _detail_rows(verdict))
        write_table(out / f"accuracy_checking_details_{journal.stamp}.csv", _DETAIL_COLUMNS, details)
        self.page = page.write(self.data(), out, "verification")

    def _count(self, verdict: Verdict) -> None:
        worst, backward = verdict.worst(), verdict.worst("backward")
        assert worst is not None
        self.counts[worst.status] += 1
        if worst.status == "SKIP":
            self._skipped[worst.message.partition(" (")[0].partition(": ")[0]] += 1
        elif backward and backward.status == "SKIP":
            self._skipped["backward alone: " + backward.message.partition(" (")[0]] += 1
        else:
            self._backward += backward is not None
        self._drawn += verdict.are_drawn and worst.status != "SKIP"
        api = self._apis.setdefault(verdict.api, _Api(verdict.api))
        api.counts[worst.status] += 1
        reason = worst.message and f"{worst.stage}: " * (worst.status != "SKIP") + worst.message
        if not api.call or (STATUSES.index(worst.status), worst.error or 0) > (
            STATUSES.index(api.status),
            api.error or 0,
        ):
            api.status, api.error, api.reason, api.call, api.where = (
                worst.status,
                worst.error,
                reason,
                verdict.call,
                verdict.where,
            )
        if worst.status in ("warning", "error") and len(self._calls) < _MOST_CALLS:
            self._calls.append(
                {
                    "call": verdict.call,
                    "where": verdict.where,
                    "status": worst.status,
                    "reason": reason,
                    "dtype": worst.dtypes[1],
                    "shape": worst.shape,
                }
            )

    @property
    def verified(self) -> int:
        return self.counts.total() - self.counts["SKIP"]

    def _headline(self) -> str:
        if not self.verified:
            return "no call could be verified"
        if self.counts["pass"] == self.verified:
            return f"all {self.verified} verified calls pass on {self._device}" + ", but the record lacks some" * (
                not self.is_whole
            )
        errors, warnings = self.counts["error"], self.counts["warning"]
        return f"errors in {errors} and warnings in {warnings} of {self.verified} calls on {self._device}"

    def _worst_first(self) -> list[_Api]:
        return sorted(
            self._apis.values(), key=lambda each: (-STATUSES.index(each.status), -(each.error or 0), each.api)
        )

    def data(self) -> dict[str, Any]:
        return finite(  # type: ignore[no-any-return]
            {
                "verdict": self._headline(),
                "device": self._device,
                "counts": {status: self.counts[status] for status in STATUSES},
                "with_backward": self._backward,
                "with_drawn_inputs": self._drawn,
                "skipped": self._skipped,
                "warnings": self._warnings,
                "apis": [vars(each) for each in self._worst_first()],
                "calls": self._calls,
                "table": str(self.table),
            }
        )

    def summary(self) -> str:
        lines = [f"freebench: {self._headline()}"]
        flagged = [each for each in self._worst_first() if each.status in ("warning", "error")]
        for each in flagged[:_MOST_PRINTED]:
            lines.append(f"  {each.status:8}{each.api}, in {each.counts[each.status]} of {each.counts.total()} calls")
            lines.append(f"          {', '.join(filter(None, (each.call, each.where)))}: {each.reason}")
        lines += [f"  and {len(flagged) - _MOST_PRINTED} more APIs"] * (len(flagged) > _MOST_PRINTED)
        if self.verified:
            drawn = f"; {self._drawn} on inputs that were drawn to fit the dump's statistics" * bool(self._drawn)
            lines.append(f"  {len(self._apis)} APIs; {self._backward} calls were also verified in backward{drawn}")
        lines += [f"  skipped {count}: {reason}" for reason, count in self._skipped.most_common(_MOST_PRINTED)]
        lines += [f"  warning: {each}" for each in self._warnings]
        return "\n".join([*lines, f"  table: {self.table}", f"  page: {self.page}", ""])
