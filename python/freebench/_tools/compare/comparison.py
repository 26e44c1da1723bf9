"""`freebench compare` on two records: where do the runs part?"""

import dataclasses
import heapq
import itertools
import pathlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from freebench._core import dumps as records
from freebench._core.dumps import Call, Dump, Tensor
from freebench._core.report import page
from freebench._core.report.results import finite
from freebench._core.report.tables import write_table
from freebench._engine import native

from . import kernel_dumps
from .alignment import Renames, align, pair_tensors
from .differences import Row, difference
from .divergence import Curve, Event

_MEASURES = [
    *("Cosine", "EucDist", "MaxAbsErr", "MaxRelativeErr", "One Thousandth Err Ratio", "Five Thousandths Err Ratio"),
    *("Max diff", "Min diff", "Mean diff", "L2norm diff"),
]
_COLUMNS = ["step", "rank", "call A", "call B", "module", "marks", "tensor", "dtype A", "dtype B", "shape A", "shape B"]
_COLUMNS += ["error", *_MEASURES, "result", "event", "note"]
_EVENTS = ("", "arises", "enters")  # in the order of freebench::Divergence::Event
_MOST_EVENTS = 500


def _apart(a: Call, b: Call) -> tuple[tuple[str, str], ...]:
    if len(a.constants) != len(b.constants) or a.name.split(".")[:2] != b.name.split(".")[:2]:
        return ()
    return tuple((x, y) for x, y in zip(a.constants, b.constants, strict=True) if x != y)


def find(path: pathlib.Path) -> dict[records.Place, pathlib.Path]:
    return records.find(path) or kernel_dumps.find(path)


def _opened(path: pathlib.Path) -> Dump:
    return kernel_dumps.KernelDump(path) if path.is_dir() else Dump(path)


class Comparison:
    def __init__(self, paths: tuple[pathlib.Path, pathlib.Path], mapping: pathlib.Path | None) -> None:
        self._paths = paths
        self._renamed = Renames(mapping)
        self._files = [find(path) for path in paths]
        for path, files in zip(paths, self._files, strict=True):
            if not files:
                raise ValueError(f"'{path}' holds no dump.json; make a record with `freebench run --handler record`")
        if all(len(files) == 1 for files in self._files):  # whatever their steps and ranks
            self._files[1] = dict(zip(self._files[0], self._files[1].values(), strict=True))
        self._shared = sorted(self._files[0].keys() & self._files[1].keys(), key=lambda each: (each[1], each))
        if not self._shared:
            raise ValueError(f"'{paths[0]}' and '{paths[1]}' share no step and rank; name one stepN/rankR of each")
        self.calls: Counter[str] = Counter()
        self.results: Counter[str] = Counter()
        self.events: list[Event] = []
        self.first_slight: Event | None = None
        self.first_unpaired = ""
        self.warnings: list[str] = []
        self.curve = Curve()

    def run(self, out: pathlib.Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self.table = write_table(out / "comparison.csv", _COLUMNS, self._all_rows())
        for side, files in zip("AB", self._files, strict=True):
            if alone := sorted(files.keys() - set(self._shared)):
                others = f", and {len(alone) - 1} more like it" if len(alone) > 1 else ""
                self.warnings.append(f"only {side} has {files[alone[0]]}{others}")
        self.warnings += [f"mapping: '{name}' matched nothing in A" for name in sorted(self._renamed.unused)]
        self.page = page.write(self.data(), out, "comparison")

    @property
    def first(self) -> Event | None:
        return min(self.events, default=self.first_slight)

    def summary(self) -> str:
        lines = [f"freebench: {self._verdict()}"]
        if first := self.first:
            place = [
                f"module {first.module}" if first.module else "",
                first.where,
                f"step {first.step}, rank {first.rank}",
            ]
            lines += ["  " + ", ".join(filter(None, place)), f"  {first.sentence()}"]
            lines += [f"  B has {first.other_call} in its place."] * (first.other_call != first.call)
            lines += [f"  Just before it is {first.after}."] * bool(first.after)
        if self.first_unpaired and not (first and first.after):
            lines.append(f"  The first unpaired call is {self.first_unpaired}.")
        for title, counts in (("calls", self.calls), ("tensors", self.results)):
            lines.append(f"  {title}: " + (", ".join(f"{n} {what}" for what, n in counts.most_common()) or "none"))
        return "\n".join([*lines, *(f"  warning: {warning}" for warning in self.warnings[:5])]) + "\n"

    def _verdict(self) -> str:
        if first := self.first:
            return f"the runs {'differ only slightly, from' if first.kind == 'slight' else 'part at'} {first.call}"
        if not self.results["same"]:
            return "nothing could be compared"
        is_whole = set(self.calls) == {"paired"} and not self.results["bad file"] and not self.warnings
        return "no difference" + ("" if is_whole else " in what could be compared")

    def data(self) -> dict[str, Any]:
        events = sorted(self.events) or [each for each in [self.first_slight] if each]
        return {
            "verdict": self._verdict(),
            "paths": [str(path) for path in self._paths],
            "calls": self.calls,
            "results": self.results,
            "warnings": self.warnings[:50],
            "events": [finite(dataclasses.asdict(each)) | {"sentence": each.sentence()} for each in events],
            "curve": [finite(point) for point in self.curve.points],
        }

    def _all_rows(self) -> Iterator[list[object]]:
        with tqdm(total=len(self._shared), disable=None, leave=False, bar_format="{l_bar}{bar}| {remaining}") as bar:
            for rank, places in itertools.groupby(self._shared, lambda each: each[1]):
                divergence = native.Divergence()
                for place in places:
                    bar.set_description(f"rank {rank}, step {place[0]}")
                    yield from self._rows(place, divergence, bar.update)

    def _rows(
        self, place: records.Place, divergence: native.Divergence, advance: Callable[[float], object]
    ) -> Iterator[list[object]]:
        step, rank, _ = place
        dumps = _opened(self._files[0][place]), _opened(self._files[1][place])
        self.warnings += [dump.damage for dump in dumps if dump.damage]
        pairs, after = align(*dumps, self._renamed), ""
        for position, (i, j) in enumerate(pairs):
            advance(0.999 / len(pairs))
            a, b = (None if index is None else dump[index] for dump, index in zip(dumps, (i, j), strict=True))
            names = [step, rank, a and a.name, b and b.name, *next((c.module, c.marks) for c in (a, b) if c)]
            if a is None or b is None:
                alone = "only in A" if a else "only in B"
                self.calls[alone] += 1
                after = f"{names[2] or names[3]}, which is {alone}"
                self.first_unpaired = self.first_unpaired or f"{after} (step {step}, rank {rank})"
                yield [*names, *[""] * (len(_COLUMNS) - len(names) - 3), alone, "", ""]
                continue
            self.calls["paired"] += 1
            sides = [
                [(x, y, difference(dumps, a.name, x, y)) for x, y in pair_tensors(ours, theirs)]
                for ours, theirs in ((a.inputs, b.inputs), (a.outputs, b.outputs))
            ]
            place_of_call = a.module or b.module or "", a.where or b.where
            at = Event(step, position / len(pairs), rank, a.name, b.name, *place_of_call, after, constants=_apart(a, b))
            event = self._judge(at, sides, divergence)
            after = ""
            for x, y, row in itertools.chain(*sides):
                self.results[row.result] += 1
                tensor = [next(each.slot for each in (x, y) if each), x and x.dtype, y and y.dtype]
                shapes = [each and list(each.shape) for each in (x, y)]
                measures = [row.error, *map(row.measures.get, _MEASURES)]
                yield [*names, *tensor, *shapes, *measures, row.result, event, row.note]

    def _judge(
        self, at: Event, sides: list[list[tuple[Tensor | None, Tensor | None, Row]]], divergence: native.Divergence
    ) -> str:
        errors = [[(row.error or 0.0, x.slot, row.note) for x, _, row in side if x] for side in sides]
        (inputs, *given), (outputs, *made) = (
            max(each, key=lambda one: one[0], default=(0.0, "", "")) for each in errors
        )
        dtypes = [each.dtype for side in sides for x, y, _ in side for each in (x, y) if each]
        kind = _EVENTS[divergence.judge(inputs, outputs, dtypes)]
        self.curve.add(f"{at.step}: {at.call}", inputs, outputs)
        if kind or (inputs + outputs > 0):
            tensor, note = given if kind == "enters" or (not kind and inputs > outputs) else made
            is_exact = any(x and y and (x.file or x.checksum) and (y.file or y.checksum) for x, y, _ in sides[0])
            event = dataclasses.replace(
                at, kind=kind or "slight", tensor=tensor, note=note, has_only_statistics=not is_exact
            )
            event = dataclasses.replace(event, input_error=inputs, output_error=outputs)
            self.first_slight = min(event, self.first_slight or event)
            self.events += [event] * bool(kind)
            if len(self.events) > 2 * _MOST_EVENTS:
                self.events = heapq.nsmallest(_MOST_EVENTS, self.events)
        return kind
