"""Computations that should agree. Each is first proved in float64, without freebench.

A case with `reference` is for `same`: `healthy` is the same mathematics, and `faulty` is not. The others are for
`isolated`: `inputs()` gives x and the others, and only `faulty` depends on the values of the others.

right    faulty is "different" or "leaks", and healthy is not
located  faulty's first finding points at a line marked `# culprit`
"""

import freebench
import torch

from . import is_culprit, load, reported


def gap(case, function):
    """In float64, how far it is from what it should equal."""
    inputs = [x.double() if x.is_floating_point() else x for x in case.inputs()]
    if hasattr(case, "reference"):
        got, true = function(*inputs), case.reference(*inputs)
    else:
        x, others = inputs
        got, true = function(x, others.flip(-1) * (2 if others.is_floating_point() else 1)), function(x, others)
    return float(((got.double() - true.double()).norm() / true.double().norm()).nan_to_num(torch.inf))


def verdict(case, function, folder):
    inputs = case.inputs()
    with folder as out:
        if hasattr(case, "reference"):
            return freebench.same(lambda: case.reference(*inputs), lambda: function(*inputs), out=out, quiet=True)
        return freebench.isolated(function, *inputs, out=out, quiet=True)


def score(folder, reports):
    for path in sorted(folder.glob("*.py")):
        case = load(path)
        assert gap(case, case.faulty) > 1e-6, f"{path.stem} has no fault"
        assert gap(case, case.healthy) < 1e-11, f"{path.stem} has no sound version"
        bad, good = (
            verdict(case, getattr(case, name), reported(reports, f"{path.stem} {name}"))
            for name in ("faulty", "healthy")
        )
        is_right = bad.verdict in ("different", "leaks") and good.verdict in ("identical", "rounding", "isolated")
        yield path.stem, {"right": is_right, "located": any(is_culprit(path, each) for each in bad.findings[:1])}
