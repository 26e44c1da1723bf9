"""Finds a smallest set of modules and lines that is enough, given a test of whether a set is."""

import ast
import linecache
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from freebench._core.plans.plan import WHOLE_MODEL
from freebench._core.report.results import ErrorShare, Finding, PathStep


@dataclass(frozen=True)
class Unit:
    """A module's path, or a source line."""

    name: str
    is_line: bool = False


Units = tuple[Unit, ...]
IsEnough = Callable[[Units], bool]


def shrink(units: Units, is_enough: IsEnough) -> Units:
    """Delta debugging: a subset that is enough, and from which no unit can be left out. `units` must be enough."""

    def needed(kept: Units, rest: Units, kept_grew: bool) -> Units:
        if kept_grew and is_enough(kept):
            return ()
        if len(rest) <= 1:
            return rest
        first, second = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        of_second = needed(kept + first, second, True)
        return needed(kept + of_second, first, bool(of_second)) + of_second

    return needed((), units, False)


def source_line(file: str, first: int, last: int = 0) -> Unit:
    """Named so that the plan still fits when the project or the environment moves."""
    inside = file.rpartition("site-packages" + os.sep)[2]
    relative = os.path.relpath(inside) if os.path.isabs(inside) else inside
    name = os.path.basename(file) if relative.startswith("..") else relative
    return Unit(f"{name}:{first}" + (f"-{last}" if last > first else ""), is_line=True)


def _statements_around(file: str, line: int) -> list[Unit]:
    """The simple statements of the function that holds the line, since precision must be carried between them."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return []
    scope: ast.AST = tree
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.lineno <= line <= (node.end_lineno or line):
            scope = node
    kinds = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.Return
    spans = sorted(
        {(node.lineno, node.end_lineno or node.lineno) for node in ast.walk(scope) if isinstance(node, kinds)}
    )
    return [source_line(file, first, last) for first, last in spans]


def _distinct(units: Sequence[Unit]) -> Units:
    """Without repeats, and without modules that lie within others."""
    paths = {unit.name for unit in units if not unit.is_line}
    return tuple(
        unit
        for unit in dict.fromkeys(units)
        if unit.is_line or not any(unit.name.startswith(path + ".") for path in paths)
    )


def widening_sets(findings: Sequence[Finding], shares: Sequence[ErrorShare] = ()) -> Iterator[Units]:
    """Ever wider sets of units: the sites of the findings and of the largest shares, then what lies around them."""
    sites: list[PathStep | ErrorShare] = [step for finding in findings for step in finding.path]
    if sites and shares:
        yield next(widening_sets(findings))
    sites += [site for site in shares if site.share > shares[0].share / 10]
    modules = [Unit(site.module) for site in sites if site.module]
    loose = [site for site in sites if not site.module and site.file]
    lines = [source_line(site.file, site.line) for site in loose]
    yield _distinct(modules + lines)
    lines = [unit for site in loose for unit in _statements_around(site.file, site.line)] or lines
    yield _distinct(modules + lines)
    while any("." in unit.name for unit in modules):
        modules = [Unit(unit.name.rpartition(".")[0] or unit.name) for unit in modules]
        yield _distinct(modules + lines)


def with_consumers(units: Units, order: Sequence[str]) -> Iterator[tuple[Units, Units]]:
    """Ways to keep the modules' results wide until they are used: the modules that hand their results on wide, and
    those that round theirs. `order` has the modules' paths as their calls ended."""
    following = {
        unit: [path for path in order[order.index(unit.name) + 1 :] if path and not unit.name.startswith(f"{path}.")]
        for unit in units
        if unit.name in order
    }
    consumers = _distinct([Unit(paths[0]) for paths in following.values() if paths])
    if consumers:
        yield tuple(unit for unit in units if unit not in consumers), consumers
    while any("." in unit.name for unit in units):
        units = _distinct([Unit(unit.name.rpartition(".")[0] or unit.name) for unit in units])
        yield (), units
    yield (), (Unit(WHOLE_MODEL),)


def narrow(units: Units, paths: Sequence[str], suspects: Units, is_enough: IsEnough) -> Units:
    """Replaces each module that is no suspect itself by those of its children that are enough."""
    pending = [unit for unit in units if not unit.is_line and unit not in suspects]
    while pending:
        unit = pending.pop()
        parent = "" if unit.name == WHOLE_MODEL else unit.name
        children = tuple(Unit(path) for path in paths if path and path.rpartition(".")[0] == parent)
        others = tuple(each for each in units if each != unit)

        def with_others(part: Units, others: Units = others) -> bool:
            return is_enough(others + part)

        if not children or not with_others(children):
            continue
        needed = shrink(children, with_others)
        if len(needed) == 1 or len(needed) < len(children):  # all of several children are better named as one
            units = others + needed
            pending += [each for each in needed if each not in suspects]
    return units
