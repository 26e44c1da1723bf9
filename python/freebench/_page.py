"""report.html: one file that needs no network. The page draws itself from the report's data."""

import json
import linecache
import pathlib
from importlib import resources
from typing import Any

_SOURCE_SUFFIXES = {".py", ".cpp", ".cc", ".cu", ".h", ".hpp"}
_CONTEXT_LINES = 3


def _excerpts(report: dict[str, Any]) -> dict[str, list[tuple[int, str]]]:
    """By "file:line". A report may come from anyone, so nothing but source files is read."""
    excerpts = {}
    for file, line in {(each["file"], each["line"]) for each in report["findings"] + report["notes"]}:
        if pathlib.Path(file).suffix in _SOURCE_SUFFIXES:
            numbers = range(max(1, line - _CONTEXT_LINES), line + _CONTEXT_LINES + 1)
            texts = ((number, linecache.getline(file, number)) for number in numbers)
            excerpts[f"{file}:{line}"] = [(number, text.rstrip()[:200]) for number, text in texts if text]
    return excerpts


def render(report: dict[str, Any]) -> str:
    parts = resources.files(__package__) / "page"
    # Within a script element only "<" can end the data, and the script puts text into the page as text alone.
    data = json.dumps(report | {"excerpts": _excerpts(report)}, separators=(",", ":")).replace("<", "\\u003c")
    page = (parts / "page.html").read_text("utf-8")
    for name in ("page.css", "charts.js", "page.js"):
        page = page.replace(f"/* {name} */", (parts / name).read_text("utf-8"))
    return page.replace("/* report.json */", data)


def write(report: dict[str, Any], folder: pathlib.Path) -> pathlib.Path:
    file = folder / "report.html"
    file.write_text(render(report), "utf-8")
    return file
