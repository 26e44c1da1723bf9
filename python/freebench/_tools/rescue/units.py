"""The parts of which a repair is made, the sets of them that are worth a trial, and the plan for a set."""

import fnmatch
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from freebench._core.plans.plan import WHOLE_MODEL, Plan, PlannedModule
from freebench._core.plans.statements import Statement, statement_at, statements_around


@dataclass(frozen=True)
class Unit:
    """A module by its path, or one statement within it. The model's own path is empty."""

    module: str
    statement: Statement | None = None
    stays_wide: bool = False

    def holds(self, path: str) -> bool:
        return self.statement is None and (self.module in ("", path) or path.startswith(f"{self.module}."))

    @property
    def parent(self) -> "Unit":
        return Unit(self.module.rpartition(".")[0])


class Site(Protocol):
    @property
    def module(self) -> str: ...
    @property
    def file(self) -> str: ...
    @property
    def line(self) -> int: ...


Units = tuple[Unit, ...]
IsEnough = Callable[[Units], bool]
Classes = Mapping[str, str]
WHOLE = Unit("")
_Part = TypeVar("_Part")


def distinct(units: Iterable[Unit]) -> Units:
    """Without repeats, and without what lies within a module that is there."""
    known = dict.fromkeys(units)

    def is_covered(unit: Unit) -> bool:
        around = (each for each in known if each != unit and each.holds(unit.module))
        return any(each.module != unit.module or unit.statement or each.stays_wide for each in around)

    return tuple(unit for unit in known if not is_covered(unit))


def shrink(units: tuple[_Part, ...], is_enough: Callable[[tuple[_Part, ...]], bool]) -> tuple[_Part, ...]:
    """Delta debugging: a subset that is enough, and from which no unit can be left out. `units` must be enough."""

    def needed(kept: tuple[_Part, ...], rest: tuple[_Part, ...], kept_grew: bool) -> tuple[_Part, ...]:
        if kept_grew and is_enough(kept):
            return ()
        if len(rest) <= 1:
            return rest
        first, second = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        of_second = needed(kept + first, second, True)
        return needed(kept + of_second, first, bool(of_second)) + of_second

    return needed((), units, False)


def statements_of(module: str, sites: Iterable[Site]) -> Iterator[Units]:
    """Those of the sites, and then all of their functions', since precision must be carried from one to the next."""
    places = [(each.file, each.line) for each in sites if each.file]
    own = distinct(Unit(module, statement_at(*each)) for each in places)
    yield own
    yield distinct([*own, *(Unit(module, other) for each in places for other in statements_around(*each))])


def widening_sets(sites: Sequence[Site], classes: Classes) -> Iterator[Units]:
    """Ever wider sets of units: the sites, and then what lies around them, short of the whole model."""
    modules = [Unit(site.module) for site in sites if site.module in classes and site.module]
    for lines in statements_of("", [site for site in sites if not site.module]):
        yield distinct([*modules, *lines])
    while any("." in unit.module for unit in modules):
        modules = [unit.parent if "." in unit.module else unit for unit in modules]
        yield distinct([*modules, *lines])


def without_rounding(units: Units, order: Sequence[str]) -> Iterator[Units]:
    """Ways to leave the modules' results wide: to whatever follows, or up to the next module. `order` has the modules'
    paths as their calls ended."""
    staying = tuple(replace(unit, stays_wide=unit.holds(unit.module) and unit != WHOLE) for unit in units)
    yield staying
    consumers = []
    for unit in staying:
        later = order[order.index(unit.module) + 1 :] if unit.stays_wide and unit.module in order else ()
        consumers += [Unit(path) for path in later if not Unit(path).holds(unit.module)][:1]
    yield distinct([*(each for each in staying if Unit(each.module) not in consumers), *consumers])


def narrow(units: Units, classes: Classes, suspects: Collection[str], is_enough: IsEnough) -> Units:
    """Replaces each module that is no suspect itself by those of its children that are enough."""
    pending = [unit for unit in units if unit.statement is None and unit.module not in suspects]
    while pending:
        unit = pending.pop()
        children = tuple(Unit(path) for path in classes if path and Unit(path).parent.module == unit.module)
        others = tuple(each for each in units if each != unit)

        def with_others(part: Units, others: Units = others) -> bool:
            return is_enough(others + part)

        if not children or not with_others(children):
            continue
        needed = shrink(children, with_others)
        if len(needed) == 1 or len(needed) < len(children):  # all of several children are better named as one
            units = others + needed
            pending += [each for each in needed if each.module not in suspects]
    return units


def _family(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "#", name)


def _glob_of(names: Sequence[str]) -> str:
    """For names of one family."""
    parts = zip(*(each.split(".") for each in names), strict=True)
    return ".".join(each[0] if len(set(each)) == 1 else "*" for each in parts)


def families(units: Units, classes: Classes) -> list[Units]:
    """Groups the units that are the same repair in modules of one class, whose paths differ only in indices."""
    groups: dict[object, Units] = {}
    for unit in units:
        key = replace(unit, module=_family(unit.module)), classes[unit.module]
        groups[key] = (*groups.get(key, ()), unit)
    return list(groups.values())


def with_siblings(units: Units, classes: Classes, from_count: int = 2) -> Units:
    """Where so many layers need a repair, the others of their family get it too."""
    for first, *others in families(units, classes):
        alike = tuple(replace(first, module=path) for path in classes if _family(path) == _family(first.module))
        if len(others) + 1 >= from_count:
            units += tuple(each for each in alike if classes[each.module] == classes[first.module])
    return distinct(units)


def as_globs(names: Collection[str], among: Collection[str]) -> list[str]:
    """A glob takes the place of some names only if it stands for just those."""
    globs = []
    for _, group in itertools.groupby(sorted(names, key=_family), _family):
        family = list(group)
        pattern = _glob_of(family)
        matched = fnmatch.filter(among, pattern)
        is_exact = pattern != WHOLE_MODEL and all(any(Unit(own).holds(each) for own in family) for each in matched)
        globs += [pattern] if is_exact else family
    return globs


def plan_for_casts(units: Units, dtype: str, classes: Classes, returns: Mapping[str, tuple[str, ...]]) -> Plan:
    entries: dict[PlannedModule, list[str]] = {}
    units = distinct(units)
    for path in classes:
        if own := [unit for unit in units if unit.module == path]:
            lines = tuple(
                (each.place, each.source) for each in sorted(unit.statement for unit in own if unit.statement)
            )
            stays_wide = own[0].stays_wide
            entry = PlannedModule("", dtype, () if stays_wide else returns.get(path, ()), lines, stays_wide)
            entries.setdefault(entry, []).append(path)
    named = ((entry, name) for entry, paths in entries.items() for name in as_globs(paths, classes))
    return Plan(tuple(replace(entry, name=name or WHOLE_MODEL) for entry, name in named))


def plan_for_engine(units: Units, classes: Classes, returns: Mapping[str, tuple[str, ...]]) -> Plan:
    """The engine finds a line wherever it runs, also outside the model."""
    modules = plan_for_casts(tuple(unit for unit in units if unit.statement is None), "float32", classes, returns)
    return replace(modules, lines=tuple(each.place for each in sorted({u.statement for u in units if u.statement})))
