"""Chooses the modules to lower from a survey, and confirms the choice by a run."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tqdm import tqdm

from freebench._capture.trials.model_step import ModelStep, Step
from freebench._core.messages import print_text
from freebench._core.options import Path, require_tolerance, writable_folder
from freebench._core.plans.plan import Plan
from freebench._core.plans.products import format_named
from freebench._core.report import page
from freebench._engine import native

from .result import Advice, ModuleAdvice
from .survey import ForwardPass, Survey

TOLERANCE = 0.05
_MOST_CONFIRMATIONS = 4
_FORMAT = 1


def _curve(candidates: list[tuple[float, float]], order: Sequence[int]) -> list[tuple[float, float]]:
    return [
        (sum(candidates[i][1] for i in order[:count]), native.joint_error(candidates, order[:count]))
        for count in range(1, len(order) + 1)
    ]


def _write(advice: Advice, in_order: Sequence[ModuleAdvice]) -> Advice:
    candidates = [(each.error, each.work) for each in in_order]
    data = {key: getattr(advice, key) for key in ("to", "tolerance", "work", "predicted_error", "error", "remarks")}
    data |= {
        "format": _FORMAT,
        "modules": [dataclasses.asdict(each) for each in advice.modules],
        "lowered": [name for name, _ in advice.plan.lowered],
        "advised_order": _curve(candidates, native.lowering_order(candidates)),
        "layer_order": _curve(candidates, range(len(candidates))),
    }
    data = json.loads(json.dumps(data), parse_constant=lambda _: "inf")
    native.write_own(advice.folder / "advice.json", json.dumps(data, indent=1).encode())
    file = advice.folder / "lowering.yaml"
    if not advice.plan.lowered:
        native.remove_own(file)
    written = advice.plan._publish(file) if advice.plan.lowered else None
    return dataclasses.replace(advice, file=written, page=page.write(data, advice.folder, "advice"))


def advise_step(step: Step, to: object, tolerance: float, out: Path, quiet: bool) -> Advice:
    require_tolerance(tolerance)
    name, folder = format_named(to), writable_folder(out)
    with tqdm(desc="freebench advise", unit=" runs", leave=False, disable=quiet or None) as progress:
        survey = step.run(Survey, to=name)
        in_order = [ModuleAdvice(**each) for each in survey.survey["modules"]]
        candidates, aim = [(each.error, each.work) for each in in_order], tolerance
        for runs_left in reversed(range(_MOST_CONFIRMATIONS + 1)):
            progress.update()
            chosen = native.choose_lowered(candidates, aim) if runs_left else []
            plan = Plan(lowered=tuple((in_order[i].module, name) for i in chosen))
            predicted = error = native.joint_error(candidates, chosen)
            if chosen:
                error = native.output_error(step.run(ForwardPass, plan=dataclasses.astuple(plan)), survey)
            if error <= tolerance:
                break
            aim = predicted * max(0.95 * tolerance / error, 0.25)
    remarks, left_out = survey.survey["remarks"], survey.survey["left_out"]
    if left_out:
        remarks.append(f"not considered: {len(left_out)} other weight matrices, such as {left_out[0]}")
    if spoilt := [in_order[i] for i in chosen if (in_order[i].gradient_error or 0) > tolerance]:
        worst = max(spoilt, key=lambda each: each.gradient_error or 0)
        remarks.append(
            f"before you train so: the tolerance is the output's, and {len(spoilt)} of those modules would leave the "
            f"gradient further off, the module {worst.module!r} by {worst.gradient_error:.0%}"
        )
    modules = tuple(sorted(in_order, key=lambda each: -each.error))
    work = sum(in_order[i].work for i in chosen)
    advice = Advice(name, tolerance, modules, plan, work, predicted, error, tuple(remarks), folder)
    advice = _write(advice, in_order)
    if not quiet:
        print_text(advice.summary())
    return advice


def advise(
    model: torch.nn.Module,
    batch: Any,
    *,
    to: str | torch.dtype = "float8_e4m3fn",
    step: Callable[[Any, Any], Any] | None = None,
    tolerance: float = TOLERANCE,
    out: Path = "freebench-out",
    quiet: bool = False,
) -> Advice:
    """Predict what lowering each linear or convolution module to a format would cost, and choose those that can go.

    The step is given as to `rescue`. The plan lowers the most work that keeps the relative error of the output within
    `tolerance`, and a run has confirmed that. The model and the generators are left as they were.
    """
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    return advise_step(ModelStep(model, batch, step), to, tolerance, out, quiet)
