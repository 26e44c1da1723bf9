"""A host that names calls as msprobe does and writes its free_benchmark.csv."""

import csv
import itertools
import pathlib
import sys

from freebench._capture.host import Host
from freebench._core.models import Models
from freebench._core.ranks import current_rank
from freebench._engine import native

from .names import Names

_COLUMNS = ["rank", "pert_mode", "stage", "step", "api_name", "max_rel", "dtype", "shape", "output_index"]


def _ours(table: pathlib.Path) -> pathlib.Path:
    """Another's file of that name is passed over."""
    head = ",".join(_COLUMNS[:2]).encode()
    for number in itertools.count():
        file = table.with_suffix(f".{number}.csv") if number else table
        if not file.exists():
            return file
        with file.open("rb") as stream:
            if stream.read(len(head)) == head:
                return file
    raise AssertionError("unreachable")


class MsprobeHost(Host):
    def __init__(self, model: Models, options: native.Options) -> None:
        super().__init__(model)
        self._names = Names()
        self._step: int | None = None
        self._folder = pathlib.Path(options.out).absolute()
        self._layer = options.perturb

    def alias(self, op: str, step: int) -> str:
        if step != self._step:
            self._step = step
            self._names.end_step()
        frame = sys._getframe().f_back
        return self._names.of(frame, op) if frame else ""

    def table(self, step: int) -> pathlib.Path:
        rank = current_rank()
        return self._folder / f"step{step}" / f"rank{'' if rank is None else rank}" / "free_benchmark.csv"

    def spelt(self, dtype: str, shape: list[int]) -> list[str]:
        return [f"torch.{dtype}", f"torch.Size({shape})"]

    def flagged(
        self, call: str, step: int, index: int, error: float, sign_flipped: bool, dtype: str, shape: list[int]
    ) -> None:
        file = _ours(self.table(step))
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a", newline="") as stream:
            table = csv.writer(stream)
            if stream.tell() == 0:
                table.writerow(_COLUMNS)
            ratio = "" if self._layer == "to_cpu" else "symbol_flipping" if sign_flipped else error
            stage = call.rpartition(".")[2]
            table.writerow(
                [self.rank() or 0, self._layer, stage, step, call, ratio, *self.spelt(dtype, shape), index or ""]
            )
