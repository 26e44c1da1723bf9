"""The launches of Triton kernels."""

import dataclasses
import functools
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from freebench._core.failures import counting_failure
from freebench._core.nests import items_in, map_items
from freebench._core.opaque import Explain, Explanation, deadline, source_at
from freebench._core.reproducer_scripts import write_script
from freebench._engine import native

from .kernel_lines import LineSearch
from .kernel_script import Part, parts_in, script_of
from .kernel_source import Function, function_of
from .kernel_widening import wide_dtype, widened_kernel

_refused: set[tuple[Function, int]] = set()
"""Kernels that do not compile with so many bits."""


def _buffer_of(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage, since a kernel may reach beyond the view that it is given."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    return (
        tensor.detach()
        if tensor.numel() == count and tensor.is_contiguous()
        else tensor.detach().as_strided([count], [1], 0)
    )


class Launch:
    def __init__(self, run: Callable[..., Any], jitted: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.kernel, self._run, self._bits = function_of(jitted), run, 64
        given = dict(zip(self.kernel.parameters, args, strict=False)) | kwargs
        leaves = [(name, each) for name, value in given.items() for each in items_in(value)]
        tensors = [(name in self.kernel.written, each) for name, each in leaves if isinstance(each, torch.Tensor)]
        buffers: dict[int, torch.Tensor] = {}
        for _, each in sorted(tensors, key=lambda pair: not pair[0]):
            buffers.setdefault(each.untyped_storage()._cdata, _buffer_of(each))
        count = len({each.untyped_storage()._cdata for is_written, each in tensors if is_written})
        self.buffers = ([*buffers.values()][:count], [*buffers.values()][count:], list[torch.Tensor]())

        def part(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            index = list(buffers).index(value.untyped_storage()._cdata)
            return Part(index, tuple(value.shape), value.stride(), int(value.storage_offset()))

        self.arguments = {name: map_items(part, value) for name, value in given.items()}
        is_retyped = any(buffers[each.untyped_storage()._cdata].dtype != each.dtype for _, each in tensors)
        has_wrapper = any(isinstance(getattr(each, "base", None), torch.Tensor) for _, each in leaves)
        self.skip = "side effects" if self.kernel.communicates else "no kernel" if is_retyped or has_wrapper else None

    @property
    def lowered(self) -> str:
        """What it feeds to tensor cores."""
        text = self.kernel.text
        if ".dot(" not in text:
            return ""
        is_exact = "'ieee'" in text or "allow_tf32=False" in text or all(each.is_cpu for each in self.buffers[0])
        return next((each for each in ("bfloat16", "float16") if f".{each})" in text), "" if is_exact else "tfloat32")

    def _start(self, jitted: Any, buffers: Sequence[torch.Tensor], bits: int = 0) -> None:
        def given(value: Any) -> Any:
            return value.of(buffers) if isinstance(value, Part) else wide_dtype(value, bits)

        arguments = {name: map_items(given, value) for name, value in self.arguments.items()}
        try:
            self._run(jitted, **arguments)
        except sys.modules["triton"].OutOfResources:  # each stage of a pipeline holds its wider blocks in shared memory
            self._run(jitted, **arguments | {"num_stages": 1})

    def run(self, tensors: list[torch.Tensor], bits: int) -> list[torch.Tensor] | str:
        if not bits:
            self._start(self.kernel.jitted, tensors)
            return []
        self._bits = bits
        if (self.kernel, bits) in _refused or self.kernel.depends_on_bits:
            return "no kernel"
        try:
            self._start(widened_kernel(self.kernel, bits), tensors, bits)
        except sys.modules["triton"].TritonError:
            _refused.add((self.kernel, bits))
            return "no kernel"
        return []

    def _pointers_to(self, buffer: int) -> set[str]:
        return {name for name, value in self.arguments.items() if isinstance(value, Part) and value.buffer == buffer}

    def _stays_within_arguments(self, buffers: list[torch.Tensor], result: int) -> bool:
        """Whether it gives the same where the rest of its arguments' storage is zeros."""
        parts, own = parts_in(self.arguments, buffers), [torch.zeros_like(each) for each in buffers]
        for part in parts:
            part.of(own).copy_(part.of(buffers))
        if all(map(torch.equal, own, buffers)):
            return True
        whole = [each.clone() for each in buffers]
        for each in (own, whole):
            self._start(self.kernel.jitted, each)
        return not any(
            native.compare_tensors(each.of(own), each.of(whole)).fails for each in parts if each.buffer == result
        )

    def _write_script(self, script: pathlib.Path, room: int, buffers: list[torch.Tensor], result: int) -> bool:
        made = script_of(self.kernel, self.arguments, buffers, result)
        return made is not None and self._stays_within_arguments(buffers, result) and write_script(script, *made, room)

    def study(self, tensors: list[torch.Tensor], result: int, came_in: float) -> Explain | None:
        if not tensors:
            return None
        kept = [each.clone() for each in tensors]

        def explain(script: pathlib.Path | None, room: int) -> Explanation:
            has_script = script is not None and self._write_script(script, room, kept, result)
            search = LineSearch(self.kernel, self._start, kept, result, self._bits)
            found = search.magnifier(came_in) if came_in else search.fault(self._pointers_to(result))
            return dataclasses.replace(found, has_script=has_script)

        return deadline.bounding(explain)


def launch(original: Callable[..., Any], jitted: Any, *args: Any, **kwargs: Any) -> Any:
    call = None
    if not kwargs.get("warmup") and not torch.compiler.is_compiling() and native.opaque_mode() != native.Mode.NOTHING:
        with counting_failure("Triton launches"):
            call = native.run_unseen(functools.partial(Launch, original, jitted, args, kwargs))
    if call is None:
        return original(jitted, *args, **kwargs)
    made = []

    def proceed() -> list[torch.Tensor]:
        made.append(original(jitted, *args, **kwargs))
        return []

    source, name = source_at([call.kernel.frame()]), f"triton.{call.kernel.tree.name}"
    native.set_source(source)
    try:
        native.call_opaque(name, native.Sort.KERNEL, call.buffers, call, proceed, call.skip, call.lowered)
    finally:
        native.set_source(None)
        call.buffers = ([], [], [])
    return made[0]
