"""`fuzz`, for a function, a model or a script."""

import functools
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from freebench._capture.fuzzing.fuzzer import SECONDS, Fuzzer
from freebench._capture.fuzzing.model_call import ModelCall, after_this_call
from freebench._capture.fuzzing.plan import REACH
from freebench._capture.fuzzing.result import Fuzzing
from freebench._capture.fuzzing.subject import Subject
from freebench._capture.trials.model_step import Step
from freebench._capture.trials.trial import Trial
from freebench._core.messages import print_text
from freebench._core.options import Path, writable_folder


def fuzz(
    fn: Callable[..., Any],
    *inputs: Any,
    reach: float = REACH,
    seconds: float = SECONDS,
    reference: Callable[..., Any] | None = None,
    step: Callable[[Any, Any], Any] | None = None,
    kernel: bool = False,
    perturb: str | Sequence[str] = (),
    seed: int = 0,
    out: Path = "freebench-out",
    quiet: bool = False,
    **options: Any,
) -> Fuzzing:
    """Look for inputs near the given ones on which `fn(*inputs)` or its backward goes wrong.

    `fn` may be a module, whose weights are then made larger too; one dict is passed to it as keywords, or to `step` as
    `rescue` does it. Values grow by at most `reach`. With `kernel`, or a `reference` that computes the same, sizes,
    strides and stale memory are varied as well. `perturb` names layers to apply to the inputs besides, and other
    keywords are options of `watch`. The model, its optimizer and the generators are left as they were.
    """
    for name, each in {"fn": fn, "reference": reference or fn, "step": step or fn}.items():
        if not callable(each):
            raise ValueError(f"{name}: expected a function or a module, got {type(each).__name__}")
    is_module, call = isinstance(fn, torch.nn.Module), None
    if step is not None:
        if not is_module or len(inputs) != 1 or reference is not None:
            raise ValueError("step: it goes with no reference, and with one batch: fuzz(model, batch, step=step)")
        call = functools.partial(step, fn)
    elif is_module and len(inputs) == 1 and isinstance(inputs[0], Mapping):
        call = functools.partial(_with_keywords, fn)
        reference = reference and functools.partial(_with_keywords, reference)
    subject = Subject(fn, inputs, call=call, reference=reference, is_kernel=kernel or reference is not None)
    if not subject.names and not is_module:
        raise ValueError("inputs: none of them is a tensor or holds one; pass the function's tensors as its arguments")
    layers = perturb.replace(",", " ").split() if isinstance(perturb, str) else perturb
    fuzzer = Fuzzer(writable_folder(out), reach, layers, seed, **options)
    fuzzer.search(subject, seconds, quiet)
    result = fuzzer.result()
    if not quiet:
        print_text(result.summary())
    return result


def _with_keywords(function: Callable[..., Any], keywords: Mapping[str, Any]) -> Any:
    return function(**keywords)


class FirstCall(Trial):
    """Fuzzes the first call of a model in a script's step."""

    lets_step_end = False

    def __init__(self, settings: Mapping[str, str], reach: float, seconds: float, seed: int) -> None:
        super().__init__()
        self._fuzzer, self._seconds = Fuzzer(pathlib.Path(settings["out"]), reach, seed=seed), seconds

    def begin(self, model: torch.nn.Module) -> None:
        self.models.append(model)
        after_this_call(model, self._search)

    def keep_outputs(self, _output: object) -> None:
        pass

    def _search(self, call: ModelCall) -> None:
        try:
            self._fuzzer.search(call.subject(), self._seconds, quiet=False)
            result = self._fuzzer.result()
        except ValueError as error:
            self.stop(error)
        self.values.survey = {"summary": result.summary(), "data": result.data()}
        self.stop()


def fuzz_step(step: Step, out: Path, **settings: Any) -> dict[str, Any]:
    """Returns what fuzz.json holds."""
    folder = writable_folder(out).absolute()
    Fuzzer(folder, settings["reach"])  # it refuses a bad one before the script starts
    survey = step.run(FirstCall, settings={"out": str(folder)}, **settings)[0].survey
    if "summary" not in survey:
        raise ValueError("the script's model did not return from its first call; see that the script runs by itself")
    print_text(survey["summary"])
    data: dict[str, Any] = survey["data"]
    return data
