"""Reads the kernel and graph dumps that msprobe makes through Ascend's runtime: a folder for each graph and step."""

import collections
import contextlib
import csv
import pathlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy

from freebench._core.dumps import Call, Dump, Place, Tensor

_TABLE = "statistic.csv"
_ARRAY = re.compile(r"([^.]+)\.(.+)\.(\d+)\.\d+\.(\d{1,30})\.(input|output)\.(\d+)(\.\w+)*\.npy")
_KEYS = ("op type", "op name", "task id", "timestamp", "io", "slot")
_STATISTICS = ("max value", "min value", "avg value", "l2norm value")


class _Item(NamedTuple):
    time: int
    kernel: tuple[str, ...]
    """Its type, its name and its task."""
    tensor: Tensor


def find(path: pathlib.Path) -> dict[Place, pathlib.Path]:
    """The folders are `rank_R/net/graph/STEP` or `time/R/model/graph/STEP`."""
    files = [
        *path.rglob(_TABLE),
        *path.rglob("mapping.csv"),
        *(each for each in path.rglob("*.npy") if _ARRAY.fullmatch(each.name)),
    ]
    found: dict[Place, pathlib.Path] = {}
    graphs: collections.Counter[tuple[int, int]] = collections.Counter()
    for folder in sorted({each.parent for each in files}):
        names = ("", "", "", *folder.absolute().parts)
        step, rank = (
            int(each) if re.fullmatch(r"\d{1,9}", each) else 0 for each in (names[-1], names[-4].removeprefix("rank_"))
        )
        found[step, rank, f"graph {graphs[step, rank]}"] = folder
        graphs[step, rank] += 1
    return found


def _rows(file: pathlib.Path) -> list[list[str]]:
    """A spreadsheet may have saved it again, with another separator."""
    text = file.read_text("utf-8-sig", "replace") if file.is_file() else ""
    heading = next((line for line in text.splitlines() if "op type" in line.lower()), text)
    separator = max(",;\t", key=heading.count)
    return [[cell.strip() for cell in row] for row in csv.reader(text.splitlines(), delimiter=separator) if any(row)]


def _call(kernel: tuple[str, ...], tensors: dict[str, Tensor]) -> Call:
    inputs, outputs = ([tensors[slot] for slot in sorted(tensors) if slot.startswith(side)] for side in ("in", "out"))
    return Call(f"Kernel.{kernel[0]}.{kernel[1]}", inputs, outputs, (), None, "", "")


class KernelDump(Dump):
    def __init__(self, folder: pathlib.Path) -> None:
        self.file, self.damage, self.head = folder, "", {"framework": "mindspore"}
        self._tensor_folder = folder.resolve()
        calls: list[tuple[tuple[str, ...], dict[str, Tensor]]] = []
        latest: dict[tuple[str, ...], dict[str, Tensor]] = {}
        for item in sorted([*self._arrays()] or self._statistics(), key=lambda each: (each.time, each.tensor.slot)):
            if item.kernel not in latest or item.tensor.slot in latest[item.kernel]:
                latest[item.kernel] = {}
                calls.append((item.kernel, latest[item.kernel]))
            latest[item.kernel][item.tensor.slot] = item.tensor
        self._calls = [_call(*each) for each in calls]

    def __len__(self) -> int:
        return len(self._calls)

    def __getitem__(self, index: int) -> Call:
        return self._calls[index]

    def _arrays(self) -> Iterator[_Item]:
        long_names = {row[0]: row[-1] for row in _rows(self.file / "mapping.csv")}
        for file in sorted(self.file.glob("*.npy")):
            if found := _ARRAY.fullmatch(long_names.get(file.name, file.name)):
                dtype, shape = "", ()
                with contextlib.suppress(OSError, ValueError, EOFError):  # `load` will say what is wrong
                    array = numpy.load(file, mmap_mode="r", allow_pickle=False)
                    dtype, shape = array.dtype.name, array.shape
                tensor = Tensor(f"{found[5]}.{found[6]}", dtype, shape, None, None, file.name)
                yield _Item(int(found[4]), found.group(1, 2, 3), tensor)

    def _statistics(self) -> Iterator[_Item]:
        file, head = self.file / _TABLE, None
        for row in _rows(file):
            if head is None:
                head = [cell.lower() for cell in row] if set(_KEYS) <= {cell.lower() for cell in row} else None
                continue
            cells = dict(zip(head, row, strict=False))
            try:
                kind, name, task, time, side, slot = (cells[key] for key in _KEYS)
                numbers = (cells.get(key, "0").lower() for key in _STATISTICS)
                statistics = tuple(
                    float({"true": "1", "false": "0", "n/a": "nan", "null": "nan"}.get(each, each)) for each in numbers
                )
                shape = tuple(map(int, re.findall(r"\d+", cells.get("shape", ""))))
                tensor = Tensor(
                    f"{side.lower()}.{slot}", cells.get("data type", "").lower(), shape, statistics, None, None
                )
                yield _Item(int(time), (kind, name, task), tensor)
            except (KeyError, ValueError) as error:
                self.damage = f"{file} has rows that cannot be read ({error!r:.80})"
        if head is None and file.exists():
            raise ValueError(f"'{file}' has no header with the columns {', '.join(_KEYS)}; use it as msprobe wrote it")
