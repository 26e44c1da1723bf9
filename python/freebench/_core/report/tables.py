"""Tables that a spreadsheet opens as they are."""

import csv
import pathlib
from collections.abc import Iterable, Sequence

from freebench._engine import native


def _as_text(cell: object) -> object:
    """So that a spreadsheet takes no name for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def write_table(file: pathlib.Path, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> pathlib.Path:
    """Returns the file, which has another name if the user has one of this."""
    draft = native.draft_for(file)
    with draft.open("w", newline="", encoding="utf-8-sig", errors="replace") as stream:
        table = csv.writer(stream)
        table.writerow(columns)
        table.writerows(map(_as_text, row) for row in rows)
    return native.keep_own(draft, file)
