"""Checks one function."""

from collections.abc import Callable
from typing import Any

import torch

from freebench._capture.run import Run, watch
from freebench._core.nests import floating_tensors, fresh_copies
from freebench._core.report.results import Finding
from freebench._core.scratch import scratch_folder


def checked_run(function: Callable[..., object], args: tuple[Any, ...], options: dict[str, Any]) -> Run:
    args = fresh_copies(args)
    module = function if isinstance(function, torch.nn.Module) else None
    leaves = [x for x in (*floating_tensors(args), *(module.parameters() if module else ())) if x.requires_grad]
    with scratch_folder() as out, watch(module, **{"out": out, "quiet": True, **options}) as run:
        kept = floating_tensors(function(*args))
        outputs = [each for each in kept if each.requires_grad]
        if outputs and leaves:
            # Ones would hide the gradient of anything that is normalised.
            with run._paused():
                chance = torch.Generator().manual_seed(0)
                weights = [torch.rand(each.shape, generator=chance).add(0.5).to(each) for each in outputs]
            kept += floating_tensors(torch.autograd.grad(outputs, leaves, weights, allow_unused=True))
    return run


def check(function: Callable[..., object], *args: Any, **options: Any) -> list[Finding]:
    """Return the findings of `function(*args)`, and of its backward if a tensor or a parameter requires a gradient.

    It works on copies of the tensors in `args`. The keywords are the options of `watch`; no file is kept unless
    they name an `out`.
    """
    return checked_run(function, args, options).findings
