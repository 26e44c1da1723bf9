"""Finds the weights, and the pieces of an optimizer's state, that their own dtype cannot move."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from freebench._capture.trials.samples import Sample
from freebench._capture.trials.trial import Trial, plain, weights_of
from freebench._core.models import named_modules, weights_by_name
from freebench._core.nests import is_floating
from freebench._core.plans.plan import Plan, PlannedUpdate
from freebench._core.plans.wide_updates import RESIDUAL, wide_value
from freebench._engine import native

from .experiments import Experiments, Repair
from .units import as_globs

_ALL_WIDE = PlannedUpdate("*", "wide", ("*",))


class UpdateSurvey(Trial):
    """Runs with every update in float32. One more step, with no gradient, shows how the optimizer's state decays."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._before: dict[torch.Tensor, torch.Tensor] = {}
        self._is_probing = False

    def keep_gradients(self, _weights: object) -> None:
        pass

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._is_probing:
            narrow = (each for each in weights_of(optimizer) if each.itemsize == 2 and each.grad is not None)
            self._before = {each: plain(each).to("cpu", copy=True) for each in narrow}

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._is_probing:
            return
        named = weights_by_name(named_modules([("", self.models[0])]))
        weights = {name: each for name, each in named.items() if each in self._before}
        needs, states = self.values.survey.setdefault("needs", {}), {}
        for name, weight in weights.items():
            state = optimizer.state[weight]
            needs[name] = [*native.need_of_weight(self._before[weight], plain(wide_value(weight, state))), []]
            own = {key: each for key, each in state.items() if key != RESIDUAL and is_floating(each)}
            states[name] = {key: plain(each).to("cpu", copy=True) for key, each in own.items() if each.dim()}
        self.values.survey["names"] = list(named)
        self._is_probing = True
        optimizer.zero_grad(set_to_none=False)
        with suppress(TypeError):  # it cannot step without a closure
            optimizer.step()
        self._is_probing = False
        for name, weight in weights.items():
            for key, first in states[name].items():
                following = plain(optimizer.state[weight][key])
                if first.shape == plain(weight).shape and native.state_needs_float32(first, following, weight):
                    needs[name][-1].append(key)


def planned_updates(experiments: Experiments, plan: Plan, sample: Sample) -> tuple[PlannedUpdate, ...]:
    """None if all is well. Otherwise also for those weights whose later, smaller updates would be lost."""
    surveyed = Repair(replace(plan, updates=(_ALL_WIDE,)))
    survey = experiments.attempt("updating in float32", [sample], surveyed, UpdateSurvey)[0].survey
    needs = survey.get("needs", {})
    if not any(is_absorbed or state for is_absorbed, _, _, state in needs.values()):
        return ()
    # State that one weight's optimizer cannot hold is as stuck for a weight that has had no gradient yet.
    state = tuple(sorted({key for *_, keys in needs.values() for key in keys}))
    groups: dict[PlannedUpdate, list[str]] = {}
    for name, (is_absorbed, is_at_risk, needs_float32, _) in needs.items():
        if is_absorbed or is_at_risk or state:
            groups.setdefault(PlannedUpdate("*", "wide" if needs_float32 else "compensated", state), []).append(name)
    # The first entry that names a weight counts, so the commonest can stand last, for all the others.
    is_for_all = sum(map(len, groups.values())) == len(needs)
    others = (max(groups, key=lambda each: len(groups[each])),) if is_for_all else ()
    named = (
        (entry, name) for entry in groups if entry not in others for name in as_globs(groups[entry], survey["names"])
    )
    return (*(replace(entry, name=name) for entry, name in named), *others)
