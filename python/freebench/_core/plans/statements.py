"""The statements that a plan names, and the files that hold them."""

import ast
import functools
import linecache
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from freebench._core.sources import file_named, name_of

SIMPLE = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.Return


@dataclass(frozen=True, order=True)
class Statement:
    file: str
    first: int
    last: int

    @property
    def place(self) -> str:
        """Such that a plan still fits when the project or the environment moves."""
        inside = name_of(self.file).rpartition("site-packages" + os.sep)[2]
        relative = os.path.relpath(inside) if os.path.isabs(inside) else inside
        name = os.path.basename(self.file) if relative.startswith("..") else relative
        return f"{name}:{self.first}" + (f"-{self.last}" if self.last > self.first else "")

    @property
    def source(self) -> str:
        return " ".join("".join(linecache.getlines(self.file)[self.first - 1 : self.last]).split())


@functools.lru_cache(8)
def _parsed(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def scope_of(file: str, line: int) -> ast.AST:
    """The innermost function that holds the line, or else the file."""
    scope = tree = _parsed("".join(linecache.getlines(file)))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.lineno <= line <= (node.end_lineno or line):
            scope = node
    return scope


def statements_around(file: str, line: int) -> list[Statement]:
    """The simple statements of the function that holds the line."""
    file = file_named(file)
    nodes = (each for each in ast.walk(scope_of(file, line)) if isinstance(each, SIMPLE))
    computing = (each for each in nodes if not isinstance(each.value, ast.Constant))
    return sorted({Statement(file, each.lineno, each.end_lineno or each.lineno) for each in computing})


def statement_at(file: str, line: int) -> Statement:
    holding = (each for each in statements_around(file, line) if each.first <= line <= each.last)
    return next(holding, Statement(file_named(file), line, line))


def find_statements(lines: Iterable[tuple[str, str]], module: torch.nn.Module) -> tuple[list[Statement], list[str]]:
    """Returns those whose source is as the plan has it, and the places of the others."""
    files = {vars(each).get("__file__") for each in list(sys.modules.values()) if hasattr(each, "__dict__")}
    functions = [each for within in module.modules() for each in (*vars(type(within)).values(), *vars(within).values())]
    files |= {each.__code__.co_filename for each in functions if isinstance(each, type(find_statements))}
    found, stale = [], []
    for place, source in lines:
        name, _, span = place.partition(":")
        first, _, last = span.partition("-")
        ending = "/" + name.lstrip("/")
        named = (each for each in files if isinstance(each, str) and f"/{name_of(each)}".endswith(ending))
        there = [Statement(each, int(first or 1), int(last or first or sys.maxsize)) for each in named]
        fitting = [each for each in there if source in ("", each.source)]
        found += fitting
        stale += [] if fitting else [place]
    return found, stale
