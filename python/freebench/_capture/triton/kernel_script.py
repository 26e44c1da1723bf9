"""Writes one launch of a Triton kernel as a plain script."""

import ast
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from freebench._core.nests import items_in
from freebench._core.reproducer_scripts import distinct, literal

from .kernel_source import Function
from .kernel_widening import wide_dtype, widened_sources

_SCRIPT = """\
# Runs one Triton kernel on its recorded inputs, and again in float64. Without a GPU, set TRITON_INTERPRET=1.
import pathlib

import torch
import triton
import triton.language as tl_wide
from safetensors.torch import load_file

{definitions}


def buffers(wide):
    data = load_file(pathlib.Path(__file__).with_suffix(".safetensors"))
    buffer = [{buffers}]
{fills}
    return [each.double() if wide and each.is_floating_point() else each for each in buffer]


buffer = ours = buffers(wide=False)
{name}[{grid}]({narrow})
buffer = exact = buffers(wide=True)
{name}_wide[{grid}]({wide})
print(f"relative error {{(ours[{result}] - exact[{result}]).norm() / exact[{result}].norm():.3g}}")
"""


@dataclass(frozen=True)
class Part:
    """A tensor argument, within one of a launch's buffers."""

    buffer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, buffers: Sequence[torch.Tensor]) -> torch.Tensor:
        return buffers[self.buffer].as_strided(self.shape, self.strides, self.offset)


def _in_kernel(value: Any) -> str | None:
    if isinstance(value, Part):
        return f"buffer[{value.buffer}].as_strided({value.shape}, {value.strides}, {value.offset})"
    if type(value).__name__ == "constexpr":
        return f"tl_wide.constexpr({_text_of(value.value)})"
    return f"tl_wide.dtype({str(value)!r})" if type(value).__name__ == "dtype" else None


def _text_of(value: Any) -> str:
    return literal(value, _in_kernel)


def _definitions(kernel: Function) -> str:
    lines = {}
    for function in kernel.all_functions:
        for name in {each.id for each in ast.walk(function.tree) if isinstance(each, ast.Name)}:
            value = function.value_of(ast.Name(name))
            if inspect.ismodule(value):
                lines[name] = f"import {value.__name__} as {name}"
            elif (callee := function.callee(ast.Name(name))) is not None:
                lines[name] = f"from {callee.jitted.fn.__module__} import {name}" * (callee.tree.name != name)
            elif inspect.isroutine(value) or isinstance(value, type(kernel.jitted)):
                lines[name] = f"from {value.__module__} import {value.__name__} as {name}"
            elif value is not None:
                lines[name] = f"{name} = {_text_of(value)}"
    sources = [*(ast.unparse(each.tree) for each in kernel.all_functions), *widened_sources(kernel, 64).values()]
    return "\n\n\n".join(["\n".join(sorted(filter(None, lines.values()))), *(f"@triton.jit\n{x}" for x in sources)])


def parts_in(arguments: dict[str, Any], buffers: Sequence[torch.Tensor]) -> list[Part]:
    """Each once, and with each of its values once."""
    parts = dict.fromkeys(each for each in items_in(arguments) if isinstance(each, Part))
    return [replace(each, shape=tuple(distinct(each.of(buffers)).shape)) for each in parts]


def script_of(
    kernel: Function, arguments: dict[str, Any], buffers: list[torch.Tensor], result: int
) -> tuple[str, dict[str, torch.Tensor]] | None:
    """With its data, which are the arguments' own values. The rest of each buffer is zeros."""
    given = {name: each for name, each in arguments.items() if name not in ("grid", "warmup")}
    grid = arguments["grid"](given) if callable(arguments["grid"]) else arguments["grid"]
    try:
        texts = {
            "definitions": _definitions(kernel),
            "narrow": ", ".join(f"{name}={_text_of(each)}" for name, each in given.items()),
            "wide": ", ".join(f"{name}={_text_of(wide_dtype(each, 64))}" for name, each in given.items()),
        }
    except TypeError:
        return None
    parts = {str(index): each for index, each in enumerate(parts_in(given, buffers))}
    texts["buffers"] = ", ".join(
        f"torch.zeros({each.numel()}, dtype={each.dtype}, device={str(each.device)!r})" for each in buffers
    )
    texts["fills"] = "\n".join(f"    {_text_of(each)}.copy_(data[{name!r}])" for name, each in parts.items())
    data = {name: each.of(buffers).to("cpu", copy=True).contiguous() for name, each in parts.items()}
    return _SCRIPT.format(result=result, name=kernel.tree.name, grid=tuple(grid), **texts), data
