"""Runs one call, forward and backward: on the device, or as its reference."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from freebench._core.nests import items_in
from freebench._engine import native

from .inputs import Inputs
from .operators import Function, Skip

_CPU = torch.device("cpu")
_HALVES = (torch.float16, torch.bfloat16)
Tensors = list[torch.Tensor | None]


@dataclass(frozen=True)
class Results:
    """On the CPU."""

    forward: Tensors
    backward: Tensors
    """For each operand that requires a gradient."""
    backward_failure: Exception | None = None
    autocast: torch.dtype | None = None


def _gradients(outputs: Tensors, leaves: list[torch.Tensor], cotangents: Tensors) -> Tensors:
    """msprobe leaves some cotangents out, so each goes to the next result of its shape."""
    pairs, remaining = [], iter(outputs)
    for cotangent in cotangents:
        fitting = (
            each for each in remaining if cotangent is None or (each is not None and each.shape == cotangent.shape)
        )
        output = next(fitting, None)
        if cotangent is not None and output is not None and output.requires_grad:
            pairs.append((output, cotangent.to(output)))
    if not pairs or not leaves:
        return []
    return list(
        torch.autograd.grad([each for each, _ in pairs], leaves, [each for _, each in pairs], allow_unused=True)
    )


def _run(
    function: Function,
    inputs: Inputs,
    sources: list[torch.Tensor],
    device: torch.device,
    around: Callable[[Callable[[], None]], None],
    cotangents: Tensors,
    autocast: torch.dtype | None = None,
) -> Results:
    needs = [each.requires_grad and bool(inputs.cotangents) for each in inputs.operands]
    sources = [each.detach().requires_grad_(need) for each, need in zip(sources, needs, strict=True)]
    given = [operand.laid_out(each) for operand, each in zip(inputs.operands, sources, strict=True)]
    outputs: Tensors = []

    def forward() -> None:
        arguments, keywords = inputs.given(given, device)
        returned = function(*arguments, **keywords)
        outputs.extend(
            each if isinstance(each, torch.Tensor) else None
            for each in items_in(given if returned is None else returned)
        )

    def fetched(tensors: Tensors) -> Tensors:
        return [None if each is None else each.detach().to(_CPU).to_dense() for each in tensors]

    with device:
        around(forward)
    try:
        gradients = _gradients(outputs, [each for each in sources if each.requires_grad], cotangents)
    except Exception as error:
        return Results(fetched(outputs), [], error, autocast)
    return Results(fetched(outputs), fetched(gradients), None, autocast)


def as_reference(function: Function, inputs: Inputs, nudge: tuple[torch.Tensor, int] | None = None) -> Results:
    """`nudge` is a tensor of the dtype by whose rounding the inputs and cotangents are to move, and a seed."""

    def wide(index: int, values: torch.Tensor) -> torch.Tensor:
        if not values.is_floating_point():
            return values
        return native.nudged(values, nudge[0], (nudge[1] << 16) + index) if nudge else values.double()

    def around(work: Callable[[], None]) -> None:
        if reason := native.run_as_reference(work, any(each.values.dtype == torch.float64 for each in inputs.operands)):
            raise Skip(reason)

    def saved(values: torch.Tensor) -> torch.Tensor:
        """What forward saves is an input of backward, and rounded like any other."""
        return wide(next(numbers), values.detach()).to(values.dtype) if values.layout == torch.strided else values

    sources = [wide(index, each.values) for index, each in enumerate(inputs.operands)]
    cotangents = [
        each if each is None else wide(index, each) for index, each in enumerate(inputs.cotangents, len(sources))
    ]
    numbers = itertools.count(len(sources) + len(cotangents))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each, saved) if nudge else contextlib.nullcontext():
        return _run(function, inputs, sources, _CPU, around, cotangents)


def on_device(function: Function, inputs: Inputs, device: torch.device) -> Results:
    """A record does not say whether autocast was on. It was, if only that gives the recorded dtype."""

    def run(autocast: torch.dtype | None) -> Results:
        def around(work: Callable[[], None]) -> None:
            with torch.autocast(device.type, autocast) if autocast else contextlib.nullcontext():
                work()

        sources = [each.values.to(device) for each in inputs.operands]
        return _run(function, inputs, sources, device, around, inputs.cotangents, autocast)

    dtypes = [inputs.result_dtype, *(each.values.dtype for each in inputs.operands)]
    half = next((each for each in dtypes if each in _HALVES), None)
    if half is None:
        return run(None)
    with contextlib.suppress(RuntimeError):
        plain = run(None)
        if not plain.forward or plain.forward[0] is None or inputs.result_dtype in (None, plain.forward[0].dtype):
            return plain
    return run(half)
