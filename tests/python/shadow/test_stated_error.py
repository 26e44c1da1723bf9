"""The stated error is that of a plain float64 run, on every fault case, and whatever its constants are."""

import ast
import math
import types

import pytest
import torch
from helpers import ROOT
from scoring import faults, reported

# Compiled code, Triton and quantisers have such an oracle in their own tests. The drift cases take many steps.
FAMILIES = ("public", "everyday", "eager", "backward", "constants")
WITHOUT_ORACLE = {
    "coarse_random_grid",  # float64 draws other numbers
    "embedding_bytes_wrap",  # float64 still quantises, and the wide run does not
    "moe_combine_order",  # it shuffles by itself
}
CASES = [
    path
    for family in FAMILIES
    for path in sorted((ROOT / "bench/cases/faults" / family).glob("*.py"))
    if path.stem not in WITHOUT_ORACLE
]


def with_constants_times(factor, path):
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and type(node.value) is float:
            node.value *= factor
    case = types.ModuleType(path.stem)
    exec(compile(tree, path, "exec"), vars(case))
    return case


def in_float64(case, function):
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in case.inputs()]
    with WithoutCasts():
        return faults.evaluate(case, function, wide)


class WithoutCasts(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def wide(each):
            if isinstance(each, torch.Tensor) and each.is_floating_point():
                return each.double()
            return torch.float64 if isinstance(each, torch.dtype) and each.is_floating_point else each

        args, kwargs = torch.utils._pytree.tree_map(wide, (args, kwargs or {}))
        return function(*args, **kwargs)


@pytest.mark.parametrize("factor", [1, 0.99])
@pytest.mark.parametrize("version", ["faulty", "healthy"])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_stated_error_is_float64s(path, version, factor, request):
    if (path.stem, version) == ("adam_beta_bf16", "faulty"):
        request.applymarker(pytest.mark.xfail(reason="torch.tensor rounds a literal before any operator sees it"))
    case = with_constants_times(factor, path)
    function = getattr(case, version)
    torch.manual_seed(0)
    run, results = faults.watched(case, function, reported({}, ""))
    torch.manual_seed(0)
    exact = in_float64(case, function)
    got, exact = (torch.cat([each.detach().flatten().double() for each in tensors]) for tensors in (results, exact))
    true = float(((got - exact).norm() / exact.norm()).nan_to_num(math.inf, math.inf))
    step = run.accuracy[-1]
    stated = step.loss_error if got.numel() == 1 and step.loss_error is not None else step.output_error
    stated = step.gradient_error if case.STAGE == "backward" else stated
    assert stated == pytest.approx(true, rel=0.2, abs=1e-7) or step.lower_bound
