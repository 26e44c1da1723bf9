"""Finds a small and cheap repair that mends the hardest samples with room to spare."""

from collections.abc import Iterable, Iterator, Sequence

from freebench._capture.fuzzing.margins import Margin
from freebench._capture.trials.samples import Sample
from freebench._capture.trials.trial import Outcome
from freebench._core.plans.statements import Statement, statement_at
from freebench._engine import native

from .experiments import Experiments, Repair, blamed_in, findings_of, shares_in
from .units import (
    WHOLE,
    IsEnough,
    Site,
    Unit,
    Units,
    distinct,
    families,
    narrow,
    plan_for_casts,
    plan_for_engine,
    shrink,
    statements_of,
    widening_sets,
    with_siblings,
    without_rounding,
)

ENGINE = "engine"
"""In place of a dtype: fix mode does the widening, and not casts."""
_MOST_BLAMES = 4
_MOST_PRODUCERS = 4
_MOST_STATEMENTS = 24
_MOST_MARGIN_ROUNDS = 12


class Search:
    """`dtype` is the one to cast to. Only outputs and gradients are judged here, and not updates."""

    def __init__(self, experiments: Experiments, checked: Outcome, dtype: str) -> None:
        self._experiments, self._checked, self.dtype = experiments, checked, dtype
        self._classes = checked.classes
        self._overflows = any(each.kind == "overflow" for each in findings_of(checked))
        self._blamed: list[Site] = []
        self._grown: Units = ()
        self.hard: list[Sample] = []
        """The samples that every candidate is tried on."""
        self.statements: list[Statement] = []
        """Those that are enough in place of the repair's modules, whether or not that is cheaper."""

    def repair(self, units: Units, dtype: str = "") -> Repair:
        if not units:
            return Repair()
        if self.dtype == ENGINE:
            return Repair(plan_for_engine(units, self._classes, self._checked.returns), True)
        return Repair(plan_for_casts(units, dtype or self.dtype, self._classes, self._checked.returns))

    def error(self, units: Units, enough_to_refuse: float = float("inf"), dtype: str = "") -> float:
        repair = self.repair(units, dtype)
        worst = 0.0
        for sample in reversed(self.hard):
            worst = max(worst, self._experiments.errors(repair, [sample]).worst)
            if worst > enough_to_refuse or worst == float("inf"):
                break
        return worst

    def widest(self) -> Units:
        """For the engine that includes the blamed lines outside the model."""
        if self.dtype != ENGINE:
            return (WHOLE,)
        sites = blamed_in(self._checked)[-1]
        return (WHOLE, *list(statements_of("", [each for each in sites if not each.module]))[-1])

    def _candidates(self, is_within_tolerance: bool) -> Iterator[list[Units]]:
        """In rounds, of which the first has the blamed sites themselves."""
        repair = self.repair(self._grown)
        hardest = max(self.hard, key=lambda each: self._experiments.errors(repair, [each]).worst)
        blamed = blamed_in(checked := self._experiments.check(repair.plan, hardest))
        self._blamed += [*blamed[0], *blamed[-1]]

        def in_all_forms(sets: Iterable[Units]) -> list[Units]:
            order = list(self._checked.returns)
            return [
                x for each in sets for x in (each, *(without_rounding(each, order) if self.dtype != ENGINE else ()))
            ]

        worst, *more = (next(widening_sets(each, self._classes)) for each in blamed)
        yield in_all_forms([worst, *[with_siblings(worst, self._classes, 1)] * self._overflows, *more])
        if self.dtype != ENGINE:
            yield [(), *((Unit(each, stays_wide=True),) for each in self._producers(shares_in(checked)))]
        if not is_within_tolerance:
            yield from (in_all_forms([each]) for each in widening_sets(blamed[-1], self._classes))

    def _producers(self, sites: Sequence[Site]) -> list[str]:
        """A blamed line may only show the rounding of a result that it is given. That is likely to be the result of
        the last module within its own, or of another module that has a share."""
        leaves = [each for each in self._checked.returns if each and self._size(Unit(each)) == 1]
        last = [each for site in sites[:1] for each in leaves if Unit(site.module).holds(each)][-1:]
        return list(dict.fromkeys([*last, *(each.module for each in sites if each.module in leaves)]))[:_MOST_PRODUCERS]

    def _best_of(self, candidates: Sequence[Units], error: float, tolerance: float) -> Units | None:
        """The first that ends the search; or else the best one, if that has removed a fault."""
        tried = []
        for candidate in candidates:
            left = self.error(grown := distinct(self._grown + candidate), error)
            if native.has_headroom(left, tolerance) or left <= tolerance < error:
                return grown
            tried.append((left, grown))
        left, grown = min(tried, key=lambda each: each[0])
        return grown if native.is_progress(error, left) and self.dtype != ENGINE else None

    def grow(self, tolerance: float) -> Units:
        """Blames the error, mends what was blamed, and does so again for what is left."""
        if self.dtype == ENGINE:  # which cannot check and fix at once
            self._grown = ()
        for _ in range(1 if self.dtype == ENGINE else _MOST_BLAMES):
            if native.has_headroom(error := self.error(self._grown), tolerance):
                break
            rounds = (self._best_of(each, error, tolerance) for each in self._candidates(error <= tolerance))
            if (grown := next(filter(None, rounds), None)) is None:
                break
            self._grown = grown
        return self._grown if self.error(self._grown) <= tolerance else self.widest()

    def _fewest(self, units: Units, is_enough: IsEnough) -> Units:
        """Large modules go first. Layers that overflow stay together, since all would get their margin anyway."""
        groups = families(units, self._classes) if self._overflows else [(each,) for each in units]
        in_order = tuple(sorted(groups, key=lambda each: self._size(each[0])))
        return sum(shrink(in_order, lambda some: is_enough(sum(some, ()))), ())

    def _size(self, unit: Unit) -> int:
        return sum(map(unit.holds, self._classes))

    def cheapest(self, units: Units, tolerance: float, samples: Sequence[Sample]) -> Repair:
        """Leaves out what is not needed, and takes in what is near its limit on any of the samples."""
        aim = max(native.rescue_aim(tolerance, self.error(units)), self.error(units))

        def is_enough(some: Units) -> bool:
            return self.error(some, aim) <= aim

        units = self._fewest(units, is_enough)
        units = narrow(units, self._classes, {each.module for each in self._blamed if each.module}, is_enough)
        if self.dtype == ENGINE or not units:
            return self.repair(units)

        safe = self._with_margin(units, tolerance, samples)
        if added := tuple(each for each in safe if each not in units):
            own = tuple(each for each in safe if each in units)
            own = () if is_enough(added) else self._fewest(own, lambda some: is_enough(added + some))
            safe = self._with_margin(added + own, tolerance, samples)
        by_lines = self._as_lines(safe, aim)
        statements = sorted({each.statement for each in by_lines if each.statement})
        self.statements = statements if all(each.statement for each in by_lines) else []
        if by_lines != safe and self._is_cheaper(self.repair(by_lines), self.repair(safe)):
            safe = self._with_margin(by_lines, tolerance, samples)
        is_about_range = self._checked.report["dtype"] == "float16" and self.dtype == "float32"
        if is_about_range and self.error(safe, aim, "bfloat16") <= aim:
            in_bfloat16 = self.repair(safe, "bfloat16")
            return in_bfloat16 if self._is_cheaper(in_bfloat16, self.repair(safe)) else self.repair(safe)
        return self.repair(safe)

    def _is_cheaper(self, repair: Repair, other: Repair) -> bool:
        return native.is_cheaper(*(self._experiments.cost(each, self.hard[0]) for each in (repair, other)))

    def _as_lines(self, units: Units, aim: float) -> Units:
        """In place of each class of modules, the fewest of its statements that are enough."""
        whole = [each for each in units if each.statement is None and not each.stays_wide]
        for kind in dict.fromkeys(self._classes[each.module] for each in whole):
            group = [each for each in whole if self._classes[each.module] == kind]
            sites = [site for site in self._blamed if any(each.holds(site.module) for each in group)]
            if kind.startswith("torch.") or not sites:  # torch's own lines are no place for a repair
                continue
            others = tuple(each for each in units if each not in group)

            def spread(lines: Units, group: list[Unit] = group, others: Units = others) -> Units:
                return others + tuple(Unit(each.module, line.statement) for each in group for line in lines)

            def is_enough(lines: Units) -> bool:
                return self.error(spread(lines), aim) <= aim

            few = (each for each in statements_of("", sites) if len(each) <= _MOST_STATEMENTS)
            if lines := next(filter(is_enough, few), None):
                units = spread(shrink(lines, is_enough))
        return units

    def _near(self, units: Units, samples: Sequence[Sample]) -> list[Margin]:
        """The sites that have little margin, and would have more in the repair's dtype."""
        margins = self._experiments.margins(self.repair(units).plan, samples)
        mendable = ("float16",) if self.dtype == "float32" else ("float16", "bfloat16", "float32")
        known = (each for each in margins if each.module in self._classes and each.file)
        return [each for each in known if each.dtype in mendable and not native.has_margin(each.factor)]

    def _unit_for(self, site: Margin, units: Units) -> Unit:
        """A site within a wide module is the cast of its result."""
        if around := next((each for each in units if each.holds(site.module)), None):
            return around.parent if around.stays_wide or around == WHOLE else Unit(around.module, stays_wide=True)
        line = Unit(site.module, statement_at(site.file, site.line))
        has_parts = self._size(Unit(site.module)) > 1 and not self._classes[site.module].startswith("torch.")
        return line if not site.module or (has_parts and line not in units) else Unit(site.module)

    def _with_margin(self, units: Units, tolerance: float, samples: Sequence[Sample]) -> Units:
        given, error = units, self.error(units)

        def is_no_worse(some: Units) -> bool:
            return (left := self.error(some)) <= tolerance or not native.is_much_worse(error, left)

        if self._overflows:
            alike = with_siblings(units, self._classes)
            units = alike if is_no_worse(alike) else units
        for _ in range(_MOST_MARGIN_ROUNDS):
            wanted = [self._unit_for(each, units) for each in self._near(units, samples)]
            if not (new := [each for each in wanted if each not in units and each != WHOLE]):
                # A line that stays near its limit is outside the model, or the cast of the model's result.
                return tuple(each for each in units if each in given or each not in wanted)
            enclosed = [each.parent if each.stays_wide and each.parent != WHOLE else each for each in new]
            grown = [with_siblings(distinct([*units, *each]), self._classes) for each in (new, enclosed)]
            if (accepted := next(filter(is_no_worse, grown), None)) is None:
                break
            units = accepted
        return units
