"""The small faults again, each as a module that `rescue` gets one batch for. Fresh inputs come from other seeds.

mendable  this torch has the fault, and the faulty code in float64 gives the true result
rescued   it is mendable, and `rescue` says "rescued"
held      under that plan, each of ten fresh inputs is within the stated tolerance of the truth
by casts  the plan needs only `apply`
as source a change to the source was printed with it
"""

import contextlib
import tempfile
from unittest import mock

import freebench
import torch

from . import load
from .faults import evaluate, is_present

FRESH = 10


class Subject(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.function = case.faulty

    def forward(self, *inputs):
        return self.function(*inputs)


def inputs_of(case, offset):
    class Shifted(torch.Generator):
        def manual_seed(self, seed):
            return super().manual_seed(seed + 1000 * offset)

    with mock.patch("torch.Generator", Shifted):
        return case.inputs()


def widened(inputs):
    return [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]


def error(case, results, offset):
    truth = evaluate(case, getattr(case, "exact", case.healthy), widened(inputs_of(case, offset)))
    errors = [(got - true).norm() / true.norm() for got, true in zip(results, truth, strict=True)]
    return float(torch.stack(errors).detach().nan_to_num(torch.inf).max())


def is_mendable(case):
    with contextlib.suppress(RuntimeError, ValueError):  # it has no float64 form
        return is_present(case) and error(case, evaluate(case, case.faulty, widened(case.inputs())), 0) < 1e-3
    return False


def marks_of(case, out):
    def step(model, inputs):
        return evaluate(case, model, inputs)

    model = Subject(case)
    result = freebench.rescue(model, tuple(case.inputs()), step=step, out=out, quiet=True)
    if result.outcome != "rescued":
        return {}
    by_casts, errors = result.casts_cost is not None, []
    if by_casts:
        freebench.apply(model, result.file)
    for offset in range(1, FRESH + 1):
        inputs = inputs_of(case, offset)
        with contextlib.nullcontext() if by_casts else freebench.watch(model, plan=result.file, out=out, quiet=True):
            results = step(model, inputs)
        errors.append(error(case, results, offset))
    held = max(errors) <= result.tolerance
    return {"rescued": True, "held": held, "by casts": by_casts, "as source": result.source_change is not None}


def score(folder, _reports):
    for path in sorted(folder.parent.glob("faults/*/*.py")):
        torch.manual_seed(0)
        if is_mendable(case := load(path)):
            with tempfile.TemporaryDirectory() as out:
                yield path.stem, {"mendable": True, **marks_of(case, out)}
