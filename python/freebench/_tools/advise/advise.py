"""Chooses the modules to lower from a survey, and confirms the choice by a run."""

import dataclasses
import json
import math
import pathlib
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from freebench._capture.trials.model_step import ModelStep, Step
from freebench._capture.trials.samples import sample_sets
from freebench._capture.trials.trial import Outcome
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
    data = {key: each for key, each in vars(advice).items() if key not in ("plan", "folder", "file", "page")}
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


def _mean_of(surveys: Sequence[Outcome]) -> list[ModuleAdvice]:
    """In the order of the model. A batch may leave a module out, as it does some of a mixture's experts."""
    by_module: dict[str, list[dict[str, Any]]] = {}
    for each in (module for survey in surveys for module in survey.survey["modules"]):
        by_module.setdefault(each["module"], []).append(each)

    def mean(field: str, values: list[Any]) -> Any:
        if field in ("module", "megabytes") or None in values:
            return values[0]
        return max(values) if field in ("overflow", "underflow") else sum(values) / len(surveys)

    return [ModuleAdvice(**{key: mean(key, [x[key] for x in each]) for key in each[0]}) for each in by_module.values()]


class _Runs(NamedTuple):
    """Means over some samples, of the runs with a plan against the wide ones."""

    error: float
    kl: float | None
    perplexity: tuple[float, float] | None

    @staticmethod
    def of(lowered: Sequence[Outcome], wide: Sequence[Outcome]) -> "_Runs":
        error = statistics.fmean(map(native.output_error, lowered, wide))
        if any("logits" not in each.survey for each in wide):
            return _Runs(error, None, None)
        kl = statistics.fmean(
            native.mean_kl(a.survey["logits"], b.survey["logits"]) for a, b in zip(lowered, wide, strict=True)
        )
        if any(each.survey["cross_entropy"] is None for each in wide):
            return _Runs(error, kl, None)
        nats = torch.tensor([[each.survey["cross_entropy"] for each in runs] for runs in (wide, lowered)])
        return _Runs(error, kl, tuple(nats.mean(1).exp().tolist()))


def _choose(
    step: Step, to: str, tolerance: float, most_kl: float | None, folder: pathlib.Path, progress: "tqdm[Any]"
) -> tuple[Advice, list[ModuleAdvice], Outcome]:
    """Also returns the modules in the order of the model, and the first survey."""
    sets = sample_sets(step.batches(), 1, is_random=False)
    seen, unseen = (next(sets)[: step.set_size] for _ in range(2))
    surveys, wide = step.run(Survey, seen, to=to), step.run(ForwardPass, unseen)
    in_order = _mean_of(surveys)
    if most_kl is not None and in_order[0].kl is None:
        raise ValueError("kl: the step gives no logits over the model's own vocabulary; give `tolerance` instead")

    def used(error: float, kl: float | None) -> float:
        """The share of the limit. A KL is a square of small errors, so its root adds up as they do."""
        return max(0 if most_kl else error / tolerance, math.sqrt(max(kl or 0, 0) / (most_kl or tolerance)))

    sizes, aim = [(used(each.error, each.kl), each.work) for each in in_order], 1.0
    for runs_left in reversed(range(_MOST_CONFIRMATIONS + 1)):
        progress.update()
        chosen = native.choose_lowered(sizes, aim) if runs_left else []
        plan = Plan(lowered=tuple((in_order[i].module, to) for i in chosen))
        lowered = step.run(ForwardPass, seen + unseen, plan=dataclasses.astuple(plan)) if chosen else surveys + wide
        on_seen, on_unseen = _Runs.of(lowered[: len(seen)], surveys), _Runs.of(lowered[len(seen) :], wide)
        worst = max(used(each.error, each.kl) for each in (on_seen, on_unseen))
        if worst <= 1:
            break
        aim = native.joint_error(sizes, chosen) * max(0.95 / worst, 0.25)
    advice = Advice(
        to,
        tolerance,
        modules=tuple(sorted(in_order, key=lambda each: -used(each.error, each.kl))),
        plan=plan,
        work=sum(in_order[i].work for i in chosen),
        predicted_error=native.joint_error([(each.error, each.work) for each in in_order], chosen),
        error=on_seen.error,
        remarks=(),
        folder=folder,
        megabytes=sum(in_order[i].megabytes for i in chosen),
        model_megabytes=surveys[0].survey["megabytes"],
        predicted_kl=on_seen.kl,
        kl=on_unseen.kl,
        most_kl=most_kl,
        perplexity=on_unseen.perplexity,
        unseen_error=on_unseen.error,
        confirmed_on=sum(not each.is_neighbour for each in unseen),
    )
    return advice, in_order, surveys[0]


def advise_step(step: Step, to: object, tolerance: float, kl: float | None, out: Path, quiet: bool) -> Advice:
    require_tolerance(tolerance)
    if kl is not None and not (isinstance(kl, int | float) and 0 < kl < math.inf):
        raise ValueError(f"kl: expected a KL divergence above 0, in nats for each token, such as 0.01, got {kl!r}")
    name, folder = format_named(to), writable_folder(out)
    with tqdm(desc="freebench advise", unit=" runs", leave=False, disable=quiet or None) as progress:
        advice, in_order, survey = _choose(step, name, tolerance, kl, folder, progress)
    remarks, left_out = survey.survey["remarks"], survey.survey["left_out"]
    if left_out:
        remarks.append(f"not considered: {len(left_out)} other weight matrices, such as {left_out[0]}")
    lowered = [each for each in in_order if (each.module, name) in advice.plan.lowered]
    if beyond := [each for each in lowered if (each.gradient_error or 0) > tolerance]:
        worst = max(beyond, key=lambda each: each.gradient_error or 0)
        remarks.append(
            f"before you train with this plan: it is chosen for the output, and {len(beyond)} of its modules would put "
            f"the gradient over {tolerance:.0%} off. The worst is {worst.module!r}, with {worst.gradient_error:.0%}"
        )
    advice = _write(dataclasses.replace(advice, remarks=tuple(remarks)), in_order)
    if not quiet:
        print_text(advice.summary())
    return advice


def advise(
    model: torch.nn.Module,
    batch: Any = None,
    *,
    batches: Iterable[Any] | None = None,
    to: str | torch.dtype = "float8_e4m3fn",
    step: Callable[[Any, Any], Any] | None = None,
    tolerance: float = TOLERANCE,
    kl: float | None = None,
    out: Path = "freebench-out",
    quiet: bool = False,
) -> Advice:
    """Predict what lowering each linear or convolution module to a format would cost, and choose those that can go.

    The plan lowers as much work as fits within the limit, and runs on unseen batches have confirmed that. The model and
    the generators are left as they were.

    Args:
        model: The model. It is run in float32.
        batch: One batch, as for `rescue`.
        batches: Several, as for `rescue`. Half of them are for the prediction, and half confirm it.
        to: The format, such as "float8_e4m3fn", "mxfp4" or "int8".
        step: As for `rescue`.
        tolerance: The relative error allowed in the output. For a language model it also bounds the KL, which is
            about the relative rise in perplexity.
        kl: For a language model, the KL divergence from the wide model that is allowed, in nats for each token. It
            takes the place of `tolerance`.
        out: The folder for lowering.yaml, advice.json and advice.html.
        quiet: Print neither progress nor the summary.
    """
    return advise_step(ModelStep(model, batch, step, batches), to, tolerance, kl, out, quiet)
