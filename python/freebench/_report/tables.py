"""What the tables and the pages' data have in common."""

import csv
import math
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any


def _as_text(cell: object) -> object:
    """So that a spreadsheet takes no name for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def write_table(file: pathlib.Path, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with file.open("w", newline="", encoding="utf-8-sig", errors="replace") as stream:
        table = csv.writer(stream)
        table.writerow(columns)
        table.writerows(map(_as_text, row) for row in rows)


def finite(value: Any) -> Any:
    """JSON has no infinity and no NaN. Each becomes "inf", within lists and dicts too."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite(each) for each in value]
    return "inf" if isinstance(value, float) and not math.isfinite(value) else value
