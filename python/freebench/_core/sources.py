"""What is known of the file that a line is in: a notebook's cell, or a part of an installed package."""

import functools
import importlib.metadata
import linecache
import os
import sys

CELL = "Cell In["
_LONGEST_LINE = 1000
_cell_files: dict[str, str] = {}


def name_of(file: str) -> str:
    """A cell is named as IPython's tracebacks name it, and linecache then knows it by that name too."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    parts = shell and shell.compile.format_code_name(file)
    if not parts:
        return file
    name = " ".join(parts)
    linecache.cache[name], _cell_files[name] = (0, None, linecache.getlines(file), name), file
    return name


def file_named(name: str) -> str:
    """The inverse of `name_of`."""
    return _cell_files.get(name, name)


def is_source(file: str) -> bool:
    """A report may come from anyone, so no other file is read for it."""
    return file in _cell_files or file.endswith((".py", ".cpp", ".cc", ".cu", ".h", ".hpp"))


@functools.cache
def _packages_in(folder: str) -> dict[str, str]:
    """By the first part of their files' paths."""
    packages: dict[str, str] = {}
    for each in importlib.metadata.distributions(path=[folder]):
        name = f"{each.metadata['Name']} {each.version}"
        rows = (each.read_text("RECORD") or "").splitlines()
        packages |= {row.partition(",")[0].partition("/")[0]: name for row in rows}
    return packages


def package_of(file: str) -> str:
    """Such as "transformers 5.27.0"; empty for the user's own file."""
    before, marker, inside = file.rpartition("-packages" + os.sep)
    top = inside.partition(os.sep)[0]
    return marker and _packages_in(before + marker).get(top, f"{top.removesuffix('.py')} (of an unknown version)")


def source_line(file: bytes, line: int) -> tuple[bytes, bytes]:
    """For the engine: the line's end, which may hold a comment, and its package."""
    name = os.fsdecode(file)
    text = linecache.getline(name, line).rstrip()[-_LONGEST_LINE:]
    return text.encode(errors="replace"), package_of(name).encode(errors="replace")
