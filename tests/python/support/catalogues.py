"""PyTorch's own catalogues of operators, modules and optimizers, run plain and under every layer.

`python catalogues.py [PART PARTS]` runs them all, or one part of them, and prints the differences and the coverage.
"""

import contextlib
import copy
import functools
import itertools
import random
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass, field

import freebench
import torch
from helpers import LAYERS
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SAMPLES = 4
COMPUTE_NOTHING = {"view", "factory", "bookkeeping", "not floating", "raised", "no data"}
UNINITIALISED = ("empty", "resize")
"""Words in the names of operators whose values are whatever the memory held."""


def copied(value):
    def copy_of(tensor):
        with torch.no_grad():
            is_plain = tensor.layout == torch.strided and not tensor.is_nested
            twin = copy.deepcopy(tensor.detach()) if is_plain else tensor.detach().clone()
        return twin.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, copy_of, value)


def tensors_in(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def bits(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if value.is_nested:
        return [bits(each) for each in value.unbind()]
    dense = value.detach().to_dense() if value.layout != torch.strided else value.detach()
    flat = dense.resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
    return value.dtype, value.shape, flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().tobytes()


def backward(results, leaves):
    outputs = [each for each in tensors_in(results) if each.requires_grad]
    leaves = [each for each in leaves if each.requires_grad and each.is_leaf]
    if not outputs or not leaves:
        return []
    try:
        return torch.autograd.grad(
            outputs, leaves, [torch.ones_like(each) * 0.75 for each in outputs], allow_unused=True
        )
    except RuntimeError as error:  # such as no derivative in this dtype
        return type(error)


def operator_cases(entry, dtype):
    """Each is a function that makes fresh arguments, and one that runs on them."""

    def functional(x, args, kwargs):
        results = entry(x, *args, **kwargs)
        return results, backward(results, tensors_in((x, args, kwargs)))

    def in_place(x, args, kwargs):
        results = entry.inplace_variant(x.clone() if x.requires_grad else x, *args, **kwargs)
        return results, backward(results, tensors_in((x, args, kwargs)))

    def with_out(x, args, kwargs):
        with torch.no_grad():
            out = tree_map_only(torch.Tensor, torch.zeros_like, entry(x, *args, **kwargs))
            return entry(x, *args, **kwargs, out=tuple(out) if isinstance(out, tuple) else out), out

    if not entry.supports_dtype(dtype, "cpu"):
        return
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    samples = list(itertools.islice(entry.sample_inputs("cpu", dtype, requires_grad=differentiable), 64))
    for sample in random.sample(samples, min(SAMPLES, len(samples))):
        make = functools.partial(copied, (sample.input, sample.args, sample.kwargs))
        yield make, functional
        if entry.inplace_variant and isinstance(sample.input, torch.Tensor) and not sample.broadcasts_input:
            yield make, in_place
        if entry.supports_out:
            yield make, with_out


def module_cases(entry, dtype):
    def run(module, args, kwargs):
        results = module(*args, **kwargs)
        return (
            results,
            backward(results, [*module.parameters(), *tensors_in((args, kwargs))]),
            dict(module.state_dict()),
        )

    samples = entry.module_inputs_func(entry, device="cpu", dtype=dtype, requires_grad=True, training=True)
    samples = [each for each in samples if each.forward_input is not None]
    for sample in random.sample(samples, min(SAMPLES, len(samples))):

        def make(sample=sample):
            building, calling = copy.deepcopy(sample.constructor_input), sample.forward_input
            return entry.module_cls(*building.args, **building.kwargs).to(dtype), *copied(
                (calling.args, calling.kwargs)
            )

        yield make, run


def optimizer_cases(entry, dtype):
    def run(weights, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = sum((each * each - each).sum() for each in weights)
            loss.backward()
            for each in weights if entry.only_supports_sparse_grads else ():
                each.grad = each.grad.to_sparse()
            return loss

        return [optimizer.step(closure) for _ in range(3)], optimizer.state_dict()["state"]

    for sample in entry.optim_inputs_func(device="cpu"):
        for way in ({}, *({name: True} for name in entry.supported_impls if name in ("foreach", "fused"))):

            def make(settings=sample.kwargs | way):
                weights = [torch.randn(4, 5).to(dtype).requires_grad_() for _ in range(2)]
                return weights, entry.optim_cls(weights, **copy.deepcopy(settings))

            yield make, run


ENTRIES = {
    **{f"operator {each.full_name}": functools.partial(operator_cases, each) for each in op_db},
    **{f"module {each.name}": functools.partial(module_cases, each) for each in module_db},
    **{f"optimizer {each.name}": functools.partial(optimizer_cases, each) for each in optim_db},
}


def outcome(case, run=None):
    """All that a case leaves behind, as bytes."""
    make, function = case
    with run._paused() if run else contextlib.nullcontext():
        torch.manual_seed(1)
        arguments = make()
    try:
        results = function(*arguments)
    except Exception as error:
        results = type(error)
    with run._paused() if run else contextlib.nullcontext():
        left = [bits(each) for each in (*tree_leaves(results), *tensors_in(arguments), torch.get_rng_state())]
    if run:
        run.step()
    return left


@dataclass
class Totals:
    cases: int = 0
    irreproducible: Counter = field(default_factory=Counter)
    differences: list = field(default_factory=list)
    failures: Counter = field(default_factory=Counter)
    checked: int = 0
    skipped: Counter = field(default_factory=Counter)
    """Under the default options, like `checked`."""

    def share(self):
        others = sum(count for reason, count in self.skipped.items() if reason not in COMPUTE_NOTHING)
        return self.checked / (self.checked + others)


def reproducible(name, dtype, totals):
    random.seed(name)
    torch.manual_seed(0)
    for case in ENTRIES[name](dtype):
        try:
            first, *others = (outcome(case) for _ in range(3))
        except (RuntimeError, ValueError):  # these settings do not go together
            continue
        if any(word in name for word in UNINITIALISED):
            yield case, lambda left, first=first: [each[:2] for each in left[:-1]] == [each[:2] for each in first[:-1]]
        elif all(each == first for each in others):
            yield case, first.__eq__
        else:
            totals.irreproducible[name] += 1


def sweep(name, totals):
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as out:
        warnings.simplefilter("ignore")
        cases = [(dtype, *each) for dtype in DTYPES for each in reproducible(name, dtype, totals)]
        totals.cases += len(cases)
        for layer in LAYERS:
            with freebench.watch(perturb=layer, out=f"{out}/{layer}", quiet=True, reproducer_size=1) as run:
                for dtype, case, is_unchanged in cases:
                    if not is_unchanged(outcome(case, run)):
                        totals.differences.append(f"{name} in {dtype} under {layer}: {case[1].__name__}")
            totals.failures.update({f"{name} under {layer}: {reason}": n for reason, n in run.coverage.failed.items()})
            if layer == "shadow":
                totals.checked += run.coverage.checked
                totals.skipped.update(run.coverage.skipped | {"failed": sum(run.coverage.failed.values())})


def main(part=0, parts=1):
    torch.set_num_threads(1)
    totals, names = Totals(), list(ENTRIES)[int(part) :: int(parts)]
    for name in names:
        print(name, file=sys.stderr, flush=True)  # so that a crash has a name
        sweep(name, totals)
    for line in (*totals.differences, *totals.failures):
        print(line)
    print(f"{len(names)} entries, {totals.cases} cases, {len(totals.differences)} differences")
    print(f"left out, since two plain runs differ: {dict(totals.irreproducible)}")
    print(f"checked {totals.checked}, {totals.share():.1%} of the floating calls; not checked: {dict(totals.skipped)}")
    sys.exit(bool(totals.differences))


if __name__ == "__main__":
    main(*sys.argv[1:])
