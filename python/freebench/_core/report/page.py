"""The pages: each is one file that needs no network, and draws itself from its data."""

import json
import linecache
import pathlib
from importlib import resources
from typing import Any

from freebench._core.sources import is_source
from freebench._engine import native

_CONTEXT_LINES = 3


def _excerpts(report: dict[str, Any]) -> dict[str, list[tuple[int, str]]]:
    """By "file:line"."""
    excerpts = {}
    for file, line in {(each["file"], each["line"]) for each in report["findings"] + report["notes"]}:
        if is_source(file):
            numbers = range(max(1, line - _CONTEXT_LINES), line + _CONTEXT_LINES + 1)
            texts = ((number, linecache.getline(file, number)) for number in numbers)
            excerpts[f"{file}:{line}"] = [(number, text.rstrip()[:200]) for number, text in texts if text]
    return excerpts


def render(data: dict[str, Any], kind: str = "report") -> str:
    """`kind` is the name of a script in assets/."""
    parts = resources.files(__package__) / "assets"
    if kind == "report":
        data = data | {"excerpts": _excerpts(data)}
    page = (parts / "page.html").read_text("utf-8").replace("{kind}", kind)
    for slot, name in (("page.css", "page.css"), ("charts.js", "charts.js"), ("page.js", f"{kind}.js")):
        page = page.replace(f"/* {slot} */", (parts / name).read_text("utf-8"))
    # Within a script element only "<" can end the data, and the script puts text into the page as text alone.
    return page.replace("/* data */", json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))


def write(data: dict[str, Any], folder: pathlib.Path, kind: str = "report") -> pathlib.Path:
    return native.write_own(folder / f"{kind}.html", render(data, kind).encode())
