"""Writes a witness as a script in plain PyTorch."""

import pathlib
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch

from freebench._core.reproducer_scripts import literal
from freebench._engine import native

from .case import Case
from .subject import Function, Subject

_MOST_BYTES = 256 << 20
_SCRIPT = '''"""Shows a fault that freebench's fuzzing has found. It needs only torch and safetensors."""

import copy
import pathlib
import runpy
import sys

import safetensors.torch
import torch

CHANGE = {change!r}
LARGER_WEIGHTS = {weights!r}
data = safetensors.torch.load_file(pathlib.Path(__file__).with_name({data!r}))


def tensor(name, device, shape, strides, offset, requires_grad, wide):
    values = data[name].to(device, torch.float64 if wide and data[name].is_floating_point() else None, copy=True)
    return values.as_strided(shape, strides, offset).detach().requires_grad_(requires_grad)


def results(function, wide=False):
    """The function's floating results, and then the gradients of its inputs and parameters."""
    tensors = [
{tensors}    ]
    if isinstance(function, torch.nn.Module):
        function = copy.deepcopy(function).to(torch.float64 if wide else None)
        for path, factor in LARGER_WEIGHTS.items():
            for each in function.get_submodule(path).parameters(recurse=False):
                each.data *= factor
        leaves = [each for each in (*tensors, *function.parameters()) if each.requires_grad]
    else:
        leaves = [each for each in tensors if each.requires_grad]
    returned = function({arguments})
    returned = returned.values() if hasattr(returned, "keys") else [returned] if torch.is_tensor(returned) else returned
    outputs = [each for each in returned if torch.is_tensor(each) and each.is_floating_point()]
    chance, roots = torch.Generator().manual_seed(0), [each for each in outputs if each.requires_grad]
    weights = [(torch.randint(32, 97, each.shape, generator=chance) / 64).to(each) for each in roots]
    gradients = torch.autograd.grad(roots, leaves, weights, materialize_grads=True) if roots and leaves else ()
    return [*outputs, *gradients]


def show(function, reference=None):
    """Prints how far its results and gradients are from those of the reference, or of itself, in float64."""
    print(f"When {{CHANGE}}:")
    for index, (ours, wide) in enumerate(zip(results(function), results(reference or function, wide=True))):
        error, lost = float((ours - wide).detach().norm() / wide.detach().norm()), int((~ours.isfinite()).sum())
        print(f"  result {{index}}: {{lost}} of {{ours.numel()}} values are not finite; the error is {{error:.3g}}")


def imported(file, name):
    sys.path.insert(0, str(pathlib.Path(file).parent))
    return runpy.run_path(file)[name]


if __name__ == "__main__":
    {main}
'''
_BY_HAND = "print(\"Call show(your function or model) from your own code: runpy.run_path(%r)['show']\" % __file__)"


def _import_of(function: Function | None) -> str | None:
    """A program's main file is not imported, since that might run it."""
    if function is None:
        return "None"
    table, name = getattr(function, "__globals__", {}), getattr(function, "__name__", "")
    if table.get(name) is not function:
        return None
    module, file = function.__module__, table.get("__file__")
    if "." in module:
        return f"__import__({module!r}, fromlist=['_']).{name}"
    return f"imported({str(pathlib.Path(file).absolute())!r}, {name!r})" if file and module != "__main__" else None


def write_witness(
    subject: Subject, case: Case, tensors: list[torch.Tensor], script: pathlib.Path
) -> pathlib.Path | None:
    """None if an argument has no spelling, or they are too large. Raises OSError."""

    def special(value: Any) -> str | None:
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{literal(key)}: {literal(each, special)}" for key, each in value.items()) + "}"
        return next((f"tensors[{index}]" for index, each in enumerate(tensors) if each is value), None)

    if any(each.layout != torch.strided for each in tensors) or sum(each.nbytes for each in tensors) > _MOST_BYTES:
        return None
    try:
        arguments = [literal(each, special) for each in subject.nest(tensors)]
    except TypeError:
        return None
    if subject.model and arguments and arguments[-1].startswith("{"):
        arguments[-1] = f"**{arguments[-1]}"
    storages = {
        str(index): each.detach().new_empty(0).set_(each.untyped_storage()).to("cpu", copy=True)
        for index, each in enumerate(tensors)
    }
    script.parent.mkdir(parents=True, exist_ok=True)
    data = native.write_own(script.with_suffix(".safetensors"), safetensors.torch.save(storages))
    rows = (
        literal(
            (str(index), str(each.device), list(each.shape), each.stride(), each.storage_offset(), each.requires_grad)
        )
        for index, each in enumerate(tensors)
    )
    function, reference = _import_of(subject.call), _import_of(subject.reference)
    text = _SCRIPT.format(
        change=case.change,
        weights=case.weights,
        data=data.name,
        tensors="".join(f"        tensor{each[:-1]}, wide),\n" for each in rows),
        arguments=", ".join(arguments),
        main=f"show({function}, {reference})" if function and reference else _BY_HAND,
    )
    return native.write_own(script, text.encode(errors="backslashreplace"))
