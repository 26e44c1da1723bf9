"""Small faults. Each has `faulty` beside a sound `healthy`, with `inputs()`, a `KIND` and a `STAGE`.

present  this torch has the fault: against float64, `faulty` is 0.1% off, and 2.5 times as far as `healthy`
found    with the default options, the faulty version has a finding
located  its first finding points at a line marked `# culprit`
named    its first finding has the case's kind
false    the sound version has a finding
rescued  under the handler "fix", the faulty version is within 8 roundings of the truth
alone    found by running each operator again by itself, with `improve_precision`
infinite its result or its gradient is not finite
caught   it is so, and `catch_nan` has a finding
"""

import contextlib
import functools
import math

import freebench
import torch

from . import is_culprit, load, reported


def evaluate(case, function, inputs):
    """The result, or the gradients of a seeded weighting of it. Every dtype holds those weights exactly."""
    result = function(*inputs)
    if case.STAGE == "forward":
        return [result]
    weights = torch.randint(32, 97, result.shape, generator=torch.Generator().manual_seed(1234), device="cpu") / 64
    result.backward(weights.to(result))
    return [each.grad for each in inputs if each.requires_grad]


def error(case, results):
    """Against the case's `exact`, or else its sound version, in float64 and without freebench."""
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in case.inputs()]
    pairs = zip(results, evaluate(case, getattr(case, "exact", case.healthy), wide), strict=True)
    return max(
        float(((got - true).norm() / true.norm()).nan_to_num(math.inf, math.inf).detach()) for got, true in pairs
    )


def is_present(case):
    bad, good = (error(case, evaluate(case, each, case.inputs())) for each in (case.faulty, case.healthy))
    return bad > max(1e-3, 2.5 * good)


def watched(case, function, folder, device="cpu", sound_steps=0, **options):
    """The run and the results. After `sound_steps`, a device judges from numbers alone."""
    inputs = [x.detach().to(device).requires_grad_(x.requires_grad) for x in case.inputs()]
    default = contextlib.nullcontext() if device == "cpu" else torch.device(device)
    with folder as out, freebench.watch(out=out, quiet=True, **options) as run, default:
        for _ in range(sound_steps):
            _kept = evaluate(case, case.healthy, [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs])
            run.step()
        results = evaluate(case, function, inputs)
    assert not run.coverage.failed, f"{case.__name__}: {run.coverage.failed}"
    return run, results


def detection(path, reports, *where):
    case = load(path)
    torch.manual_seed(0)
    faulty, sound = (
        watched(case, getattr(case, name), reported(reports, f"{path.stem} {name}"), *where)[0].findings
        for name in ("faulty", "healthy")
    )
    return {
        "found": bool(faulty),
        "located": bool(faulty) and is_culprit(path, faulty[0]),
        "named": bool(faulty) and faulty[0].kind == case.KIND,
        "false": bool(sound),
    }


@functools.cache
def marks_on(path, *where):
    """For the tests, which also ask on a device."""
    return detection(path, {}, *where)


def other_modes(path, reports):
    case = load(path)

    def run(**options):
        torch.manual_seed(0)
        return watched(case, case.faulty, reported(reports, f"{path.stem} {options}"), **options)

    rounding = max(torch.finfo(x.dtype).eps for x in case.inputs() if x.is_floating_point()) / 2
    scanned, results = run(catch_nan=True)
    is_infinite = not all(each.isfinite().all() for each in results)
    return {
        "rescued": error(case, run(handler="fix")[1]) <= 8 * rounding,
        "alone": bool(run(perturb="improve_precision")[0].findings),
        "infinite": is_infinite,
        "caught": is_infinite and bool(scanned.findings),
    }


def score(folder, reports):
    for path in sorted(folder.glob("*.py")):
        marks = detection(path, reports) | other_modes(path, reports)
        if load(path).KIND == "nondeterministic":
            reports.update({run: None for run in reports if run.startswith(f"{path.stem} ")})
        yield path.stem, {"present": is_present(load(path)), **marks}
