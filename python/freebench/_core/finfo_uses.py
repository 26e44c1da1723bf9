"""Tells whether a call's constant may come from `finfo`. See Note [Constants from a dtype]."""

import ast
import functools
import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from typing import Any

from .markers import stack_markers

_LIMITS = {"eps", "resolution", "tiny", "smallest_normal", "max", "min"}
_CALLERS = 3
"""How many of the user's functions a constant is followed through as an argument."""


def _names_in(nodes: Iterable[ast.AST]) -> set[str]:
    within = (each for node in nodes for each in ast.walk(node))
    return {getattr(each, "id", None) or getattr(each, "attr", "") for each in within}


def _is_constant(value: ast.expr) -> bool:
    """Whether it is a limit, or one that was scaled or wrapped, and not data that was computed with one."""
    if isinstance(value, ast.BinOp):
        return _is_constant(value.left) and _is_constant(value.right)
    if isinstance(value, ast.UnaryOp):
        return _is_constant(value.operand)
    if isinstance(value, ast.Call) and "finfo" not in _names_in([value.func]):
        return bool(value.args) and _is_constant(value.args[0])
    return isinstance(value, ast.Constant) or "finfo" in _names_in([value])


class _Source:
    def __init__(self, text: str) -> None:
        self._nodes = list(ast.walk(ast.parse(text)))
        self._constants: dict[str, set[str]] = {}
        for node in self._nodes:
            value = node.value if isinstance(node, ast.Assign | ast.AnnAssign | ast.keyword) else None
            if value is not None and "finfo" in (names := _names_in([value])) and _is_constant(value):
                for name in self._targets(node):
                    self._constants.setdefault(name, set()).update(names)

    @staticmethod
    def _targets(node: ast.AST) -> list[str]:
        targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
        return [
            getattr(each, "id", None) or getattr(each, "attr", None) or getattr(each, "arg", "") for each in targets
        ]

    def names_at(self, line: int, kinds: tuple[type[ast.expr | ast.stmt], ...]) -> set[str]:
        """In the nodes of these kinds around the line, and in the constants that those name."""
        spans: Iterable[Any] = (each for each in self._nodes if isinstance(each, (*kinds, ast.Lambda)))
        around = [each for each in spans if each.lineno <= line <= (each.end_lineno or line)]
        begins = max((each.lineno for each in around if isinstance(each, ast.Lambda)), default=0)
        # A call that a lambda is written into has not made that lambda's constants.
        names = _names_in(
            each
            for each in around
            if isinstance(each, kinds) and (each.lineno >= begins or isinstance(each, ast.FunctionDef))
        )
        return names.union(*(self._constants.get(name, ()) for name in names))


@functools.lru_cache(64)
def _source_of(text: str) -> _Source | None:
    try:
        return _Source(text) if "finfo" in text else None
    except SyntaxError:
        return None


def _names_at(file: str, line: int, *kinds: type[ast.expr | ast.stmt]) -> set[str]:
    source = _source_of("".join(linecache.getlines(file)))
    return source.names_at(line, (ast.Call, ast.BinOp, ast.Compare, *kinds)) if source else set()


def limits_in_use(file: bytes, line: int) -> list[str]:
    """In the function around this line, in torch's functions below it, and in the calls that led to it."""
    scopes, users = [_names_at(os.fsdecode(file), line, ast.FunctionDef, ast.Lambda)], 0
    for frame, number in traceback.walk_stack(sys._getframe(1)):
        code = frame.f_code
        has_source = bool(linecache.getline(code.co_filename, number))
        if users == 0 and (code.co_name != "<module>" or not has_source):
            scopes.append({*code.co_names})
        scopes.append(_names_at(code.co_filename, number))
        if (users := users + stack_markers().is_users(code.co_filename)) == _CALLERS:
            break
    return sorted(_LIMITS & set().union(*(names for names in scopes if "finfo" in names)))
