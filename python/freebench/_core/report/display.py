"""How results show at a prompt and in a notebook."""

import html
import linecache
from typing import Any

from freebench._core.sources import is_source

_BOX = "border-left:4px solid {colour};padding:2px 12px;margin:4px 0;text-align:left"
COLOURS = {"high": "#c0262d", "medium": "#a15c00", "low": "#1f63b8", "good": "#1a7f37", "note": "#8b949e"}


def box(title: str, lines: list[str], colour: str = "note", code: str = "") -> str:
    """All of it is text, whatever it holds."""
    parts = [f"<b>{html.escape(title)}</b>", f"<pre>{html.escape(code)}</pre>" * bool(code)]
    parts += [f'<div style="white-space:pre-wrap">{html.escape(each)}</div>' for each in lines if each]
    return f'<div style="{_BOX.format(colour=COLOURS.get(colour, COLOURS["note"]))}">{"".join(parts)}</div>'


def source_at(file: str, line: int) -> str:
    return linecache.getline(file, line).strip()[:200] if is_source(file) else ""


class Summarised:
    """For a result whose `summary` says it all. A dataclass needs `repr=False` to keep this repr."""

    def summary(self) -> str:
        raise NotImplementedError

    def _title(self) -> str:
        return self.summary().partition("\n")[0].removeprefix("freebench: ")

    def __str__(self) -> str:
        return self.summary().rstrip()

    def __repr__(self) -> str:
        return f"<freebench.{type(self).__name__}: {self._title()}>"

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        rest = (each.removeprefix("  ") for each in str(self).splitlines()[1:])
        return box(self._title(), [], code="\n".join(rest))
