"""Small numerical faults, each beside a sound version of the same mathematics.

`KIND` and the `# culprit` marks in faults/ are model-labelled. `python test_faults.py [folder]` prints the score.
"""

import contextlib
import functools
import importlib.util
import sys
import tempfile
from pathlib import Path

import freebench
import pytest
import torch

FOLDER = Path(__file__).with_name("faults")


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    case = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    return case


def evaluate(case, function, inputs):
    result = function(*inputs)
    if case.STAGE == "forward":
        return [result]
    result.backward((1 + torch.arange(result.numel()) % 5 / 8).view(result.shape).to(result))
    return [each.grad for each in inputs if each.requires_grad]


def error(case, function):
    """Against the sound version in float64, without freebench."""
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in case.inputs()]
    pairs = zip(evaluate(case, function, case.inputs()), evaluate(case, case.healthy, wide), strict=True)
    return max(float(((got - true).norm() / true.norm()).nan_to_num(torch.inf)) for got, true in pairs)


def findings(case, function, device="cpu", sound_steps=0):
    """After `sound_steps`, a device judges from numbers alone."""
    inputs = [x.detach().to(device).requires_grad_(x.requires_grad) for x in case.inputs()]
    default = contextlib.nullcontext() if device == "cpu" else torch.device(device)
    with tempfile.TemporaryDirectory() as out, freebench.watch(out=out, quiet=True) as run, default:
        for _ in range(sound_steps):
            torch.ones(4).exp().tolist()
            run.step()
        _kept = evaluate(case, function, inputs)
    assert run.coverage.failed == {}
    return run.findings


@functools.cache
def score(path, *where):
    case = load(path)
    first = next(iter(findings(case, case.faulty, *where)), None)
    culprits = [n for n, line in enumerate(path.read_text().splitlines(), 1) if "# culprit" in line]
    return {
        "found": first is not None,
        "located": first is not None and first.line in culprits,
        "named": first is not None and first.kind == case.KIND,
        "quiet": findings(case, case.healthy, *where) == [],
    }


# Where freebench falls short, and why. docs/measurements.md counts these as misses.
ALL = {"found", "located", "named"}
SHORT = {
    "adam_beta_bf16": ALL,  # torch.tensor rounds a literal before any operator sees it
    "softplus_low_threshold": ALL,  # an argument chooses another function, in float64 too
    "flow_warp_bf16": {"located", "named"},  # blamed on the subtraction that exposes the rounding
    "gelu_negative_tail": {"named"},
    "gram_schmidt_features": {"named"},
    "max_pool_offset_mask": {"named"},
    "noisy_or_rare": {"named"},
    "tanh_saturated_action_grad": {"named"},
}


def marks_of_each_case():
    for path in sorted(FOLDER.glob("*.py")):
        for mark in ("found", "located", "named", "quiet"):
            expected = pytest.mark.xfail(mark in SHORT.get(path.stem, ()), reason="listed in SHORT", strict=True)
            yield pytest.param(path, mark, marks=expected, id=f"{path.stem}-{mark}")


@pytest.mark.parametrize(("path", "mark"), list(marks_of_each_case()))
def test_the_fault_is_found_and_its_sound_twin_is_quiet(path, mark):
    case = load(path)
    if error(case, case.faulty) < max(1e-3, 10 * error(case, case.healthy)):
        pytest.skip("this torch does not have the fault")
    assert score(path)[mark]


if __name__ == "__main__":
    scores = [score(path) for path in sorted(Path(sys.argv[1] if len(sys.argv) > 1 else FOLDER).glob("*.py"))]
    print(f"{len(scores)} cases:", {name: sum(each[name] for each in scores) for name in scores[0]})
