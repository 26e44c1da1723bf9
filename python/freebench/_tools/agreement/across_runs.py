"""Tells from two traces whether their runs compute the same."""

import math
import pathlib
from dataclasses import dataclass, field
from typing import NamedTuple

from freebench._core.traces import Entry, Trace
from freebench._engine import native

from .kept import compare_kept
from .modules import Modules, other_data
from .parameters import Pair, match, plain_name
from .sketches import Gap, Limits
from .tokens import TokenGap

_ADVICE = (
    "More precision will not help: compare what the two programs do there, and what they sum or average over the ranks."
)
_FLIPPED_ROUTING = 0.5


class Mismatch(NamedTuple):
    file: str
    line: int
    module: str
    step: int
    evidence: str
    advice: str = _ADVICE


@dataclass
class Outcome:
    verdict: str
    distance: float = 0
    wide_distance: float = 0
    remarks: list[str] = field(default_factory=list)
    mismatch: Mismatch | None = None
    tokens: dict[str, TokenGap] = field(default_factory=dict)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _in_both(kind: str, names: tuple[str, str]) -> str:
    first, second = (each or "the model" for each in names)
    return (
        f"{kind} {first}" + (f" ({second} in the second run)" if second != first else "")
        if any(names)
        else first.capitalize()
    )


class _Step:
    def __init__(self, number: int, first: list[Entry], second: list[Entry], with_updates: bool) -> None:
        self.number, self._runs, self._ranks = number, (first, second), first + second
        all_limits = [native.limits_of_agreement(each["precision"], each["wide"]) for each in self._ranks]
        self._limits = Limits(*map(max, zip(*all_limits, strict=True)))
        self._modules = Modules(first, second)
        self._pairs, self.other_weights = match(first, second)
        self._kept: dict[str, Gap] = {}
        self.tokens: dict[str, TokenGap] = {}
        self.remarks: list[str] = []
        self._compare_kept()
        for what in ("gradient", "update")[: 1 + with_updates]:
            self._compare_parameters(what)
        self.gaps = [*self._kept.values(), *(each for pair in self._pairs for each in pair.gaps.values())]
        self._has_only_outputs = not self.gaps
        if not self.gaps and (agree := self._modules.agree("")) is not None:
            self.gaps = [Gap(0, 0 if agree else math.inf, bool(self._modules.agree("", "real")), not agree)]
            self.remarks.append(
                "There are no gradients and nothing was kept, so only the model's outputs were compared, as sets of "
                "values. `freebench.keep` gives a distance."
            )

    @property
    def stated(self) -> list[Gap]:
        """Adam makes a whole step of a gradient's sign, so the updates count only if they alone differ."""
        earlier = [*self._kept.values(), *(each.gaps["gradient"] for each in self._pairs if "gradient" in each.gaps)]
        is_in_update = any(each.is_mismatch for each in self.gaps) and not any(each.is_mismatch for each in earlier)
        return self.gaps if is_in_update or not earlier else earlier

    def _compare_kept(self) -> None:
        names = [dict.fromkeys(name for each in ranks for name in each["kept"]) for ranks in self._runs]
        for name in names[0] | names[1]:
            first, second = ([each["kept"][name] for each in ranks if name in each["kept"]] for ranks in self._runs)
            if not first or not second:
                self.remarks.append(f"Only the {'first' if first else 'second'} run has kept {name}.")
                continue
            self._kept[name], tokens = compare_kept(first, second, self._limits)
            if tokens is not None:
                self.tokens[name] = tokens
                self.remarks += tokens.sentences(name)

    def _compare_parameters(self, what: str) -> None:
        """Unless one run has none at all, as a sampler."""
        pairs = [each for each in self._pairs if any(each.has(what))]
        if all(any(each.has(what)[side] for each in pairs) for side in (0, 1)):
            usual = math.sqrt(sum(each.whole(0, what).norm ** 2 for each in pairs) / sum(each.count for each in pairs))
            for each in pairs:
                each.compare(what, self._limits, usual)

    def doubt(self) -> str:
        """Why twins that differ show nothing; empty if they do."""
        if self.other_weights:
            return f"the runs have other weights: {_some(self.other_weights)}. Seed both alike, or load one checkpoint"
        if reason := other_data(*self._runs):
            return reason
        not_followed = sorted({what for each in self._ranks for what in each["not_followed"]})
        limit = _FLIPPED_ROUTING if any("routing" in each for each in not_followed) else self._limits.rounding
        differing = [each for each in self.stated if each.is_mismatch]
        if not_followed and (self._has_only_outputs or all(each.of_twins <= limit for each in differing)):
            return f"the wide run could not follow {_some(not_followed)}, and the rounding there may be all of the gap"
        if any(each["has_reads"] for each in self._ranks) and all(
            abs((each.factor or 0) - 1) <= limit for each in differing
        ):
            return "they differ by one factor near 1, which may be a rounded norm that went through Python"
        return ""

    def _pattern(self, pair: Pair, what: str) -> str:
        differing = [each.gaps[what] for each in self._pairs if what in each.gaps and each.gaps[what].is_mismatch]
        count = (
            f"The {what}s of {len(differing)} of {sum(what in each.gaps for each in self._pairs)} parameters differ."
        )
        if (factor := pair.gaps[what].factor) is None:
            return f"{pair.patterns[what]} {count}".strip()
        sizes = {len(ranks) for ranks in self._runs} - {1}
        ranks = [f"1/{each}" for each in sizes if math.isclose(factor * each, 1, rel_tol=1e-5)]
        ranks += [str(each) for each in sizes if math.isclose(factor, each, rel_tol=1e-5)]
        is_everywhere = all(math.isclose(each.factor or 0, factor, rel_tol=1e-4) for each in differing)
        return (
            f"In the second run it is {ranks[0] if ranks else f'{factor:.6g}'} times the first's"
            + ", which goes with the number of ranks: look for a sum in place of a mean" * bool(ranks)
            + f". {count}"
            + " All of them do by that factor." * (is_everywhere and len(differing) > 1)
        )

    def mismatch(self) -> Mismatch:
        def at(entry: Entry | None, module: str, evidence: str) -> Mismatch:
            return Mismatch(
                entry["file"] if entry else "", entry["line"] if entry else 0, plain_name(module), self.number, evidence
            )

        if parting := self._modules.parting():
            return at(
                self._modules.entry_of(parting.name),
                parting.name,
                f"{_in_both('The module', parting.names)} {parting.sentence}.",
            )
        opening = "The modules' outputs agree. " * (self._modules.agree("") is True)
        order = {name: place for place, name in enumerate(self._modules.in_order())}

        def module_of(pair: Pair) -> str:
            return plain_name(pair.names[0]).rpartition(".")[0]

        def first_in(what: str, when: str) -> Mismatch | None:
            differing = [each for each in self._pairs if what in each.gaps and each.gaps[what].is_mismatch]
            if not differing:
                return None
            pair = max(differing, key=lambda each: order.get(module_of(each), -1))
            subject = _in_both(f"The {what} of", pair.names)
            return at(
                self._modules.entry_of(module_of(pair)),
                module_of(pair),
                f"{opening}{subject} {when}. {self._pattern(pair, what)}",
            )

        kept = {
            name: f"What was kept as {name} differs"
            + (f": the second run's is {gap.factor:.6g} times the first's." if gap.factor else ".")
            for name, gap in self._kept.items()
            if gap.is_mismatch
        }
        keeping = (each["kept"][name] for name in kept for each in self._runs[1] if name in each["kept"])
        return (
            first_in("gradient", "is the first that differs in the backward pass")
            or (None if kept else first_in("update", "differs, although its gradient does not"))
            or at(next(keeping, self._modules.entry_of("")), "", opening + " ".join(kept.values()))
        )


def _missing(trace: Trace, step: int, ranks: list[Entry]) -> str:
    expected = max(each["ranks"] for each in ranks)
    return f"step {step} of {trace.name} has {len(ranks)} of {expected} ranks" if len(ranks) < expected else ""


def _compare(first: Trace, second: Trace) -> Outcome:
    for each in (first, second):
        if not each.files:
            return Outcome(
                "unknown",
                remarks=[f"{each.name} holds no whole step of a trace. Run it with --trace, to the end of a step."],
            )
    numbers, outcome = sorted(first.files.keys() & second.files.keys()), Outcome("identical")
    done: list[int] = []
    reason = "" if numbers else "the traces have no step in common; choose the same with --steps"
    for number in numbers:
        ours, theirs = first.ranks_of(number), second.ranks_of(number)
        if reason := _missing(first, number, ours) or _missing(second, number, theirs):
            reason = f"a trace is cut short: {reason}"
            break
        # Once rounding has parted them, so has it the optimizers' state.
        step = _Step(number, ours, theirs, with_updates=outcome.verdict == "identical")
        if done and step.other_weights:
            outcome.remarks.append(
                f"From step {number} on, rounding has given the runs other weights, so later steps are not compared."
            )
            break
        outcome.remarks, outcome.tokens = step.remarks, step.tokens or outcome.tokens
        outcome.distance = max([outcome.distance, *(each.of_programs for each in step.stated)])
        outcome.wide_distance = max([outcome.wide_distance, *(each.of_twins for each in step.stated)])
        if not step.gaps or step.other_weights or any(each.is_mismatch for each in step.gaps):
            reason = step.doubt() or "they have no gradient, kept tensor or output in common" * (not step.gaps)
            if not reason:
                outcome.verdict, outcome.mismatch = "different", step.mismatch()
                return outcome
            reason = f"in step {number}, {reason}"
            break
        outcome.verdict = outcome.verdict if all(each.is_identical for each in step.gaps) else "rounding"
        done.append(number)
    cut = [each.name for each in (first, second) if not each.is_complete]
    reason = reason or (f"the trace {cut[0]} is cut short: its run was killed, or is still going" if cut else "")
    if done:
        steps = f"step {done[0]}" if len(done) == 1 else f"{len(done)} steps, from {done[0]} to {done[-1]}"
        outcome.remarks.insert(0, f"They agree in {steps}.")
    if reason:
        outcome.verdict, outcome.remarks = "unknown", [f"{reason[0].upper()}{reason[1:]}.", *outcome.remarks]
    return outcome


def compare(first: pathlib.Path, second: pathlib.Path) -> Outcome:
    traces = Trace.open(first), Trace.open(second)
    try:
        return _compare(*traces)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"{first} or {second} holds a damaged trace ({error!r}); make it again") from error
