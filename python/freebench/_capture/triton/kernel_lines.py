"""Finds the line of a Triton kernel that is to blame, by running altered copies of it on the inputs that it had."""

import ast
import bisect
import contextlib
import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from freebench._core.opaque import WIDE, Explanation, Symptom, deadline, source_at
from freebench._engine import native

from .kernel_source import Function, called_name
from .kernel_widening import Change, widened_kernel

Start = Callable[[Any, list[torch.Tensor], int], None]


class LineSearch:
    def __init__(self, kernel: Function, start: Start, tensors: list[torch.Tensor], index: int, bits: int) -> None:
        """The faulty result is written into the tensor at `index`."""
        self._kernel, self._start, self._tensors, self._index, self._bits = kernel, start, tensors, index, bits
        self._statements = list(dict.fromkeys(kernel.statements()))
        self._exact = self._result(widened_kernel(kernel, bits), bits)

    def _result(self, jitted: Any, bits: int = 0) -> torch.Tensor:
        deadline.check()
        own = [x.to(WIDE[bits] if bits and x.is_floating_point() else x.dtype, copy=True) for x in self._tensors]
        self._start(jitted, own, bits)
        return own[self._index]

    def _altered(self, change: Change) -> torch.Tensor | None:
        with contextlib.suppress(sys.modules["triton"].TritonError):  # a loop's value would change its dtype
            return self._result(widened_kernel(self._kernel, self._bits, change), self._bits * (change.first is None))
        return None

    def _error(self, result: torch.Tensor | None) -> float:
        return math.nan if result is None else native.compare_tensors(result, self._exact).error

    def _at(self, number: int, evidence: str, symptom: Symptom = "") -> Explanation:
        function, statement = self._statements[number]
        frames = [self._kernel.frame()] * (function is not self._kernel) + [function.frame(statement.lineno)]
        return Explanation(source_at(frames), evidence, symptom)

    def _first(self, is_enough: Callable[[int], bool]) -> int:
        return bisect.bisect_left(range(len(self._statements)), True, key=is_enough)

    def _nan(self) -> Explanation:
        def is_finite(last: int) -> bool:
            result = self._altered(Change(without_nan=last))
            return result is not None and not result.isnan().any()

        number = self._first(is_finite)
        return self._at(number, "The NaNs are made in this line.") if number < len(self._statements) else Explanation()

    def _in_memory(self, pointers: set[str], error: float) -> Explanation:
        """Wide arithmetic does not help what is kept in a narrow tensor."""
        dtype = self._tensors[self._index].dtype
        for number, (_, statement) in enumerate(self._statements):
            if any(isinstance(each, ast.Call) and called_name(each) == "atomic_add" for each in ast.walk(statement)):
                return self._at(number, f"Each addition in this line is rounded to {dtype}.", "accumulates")
        if native.is_jump(self._error(self._exact.to(dtype)), error):
            return Explanation()
        for number, (function, statement) in reversed(list(enumerate(self._statements))):
            if function is self._kernel and function.written_in(statement) & pointers:
                return self._at(number, f"This line stores values that {dtype} cannot hold.")
        return Explanation()

    def fault(self, pointers: set[str]) -> Explanation:
        """The last statement from which on a wide kernel removes the error. `pointers` are those to the result."""
        if self._exact.isnan().any():
            return self._nan()
        error = self._error(self._result(self._kernel.jitted))

        def is_mended(change: Change) -> bool:
            return native.is_jump(self._error(self._altered(change)), error)

        number = self._first(lambda first: not is_mended(Change(first))) - 1
        if number < 0:
            return self._in_memory(pointers, error)
        evidence = f"The error goes if the kernel computes in float{self._bits} from this line on."
        is_half = ".float16" in self._kernel.text or any(each.dtype == torch.float16 for each in self._tensors)
        own, wide = torch.finfo(torch.float16 if is_half else torch.float32), torch.finfo(WIDE[self._bits])
        if not is_mended(Change(number, number, shift=round(math.log2(wide.max / own.max)))):
            return self._at(number, f"{evidence} A value here is beyond {own.dtype}'s range.", "overflows")
        if not is_mended(Change(number, number, shift=round(math.log2(wide.tiny / own.tiny * wide.eps / own.eps)))):
            return self._at(number, f"{evidence} Values here lie below {own.dtype}'s normal range.", "underflows")
        function, statement = self._statements[number]
        if function.accumulates(statement):
            return self._at(number, evidence, "accumulates")
        # The line that rounds may be harmless but for a later one.
        cancelling = self.magnifier(own.eps, number)
        return cancelling if cancelling.symptom else self._at(number, evidence)

    def magnifier(self, came_in: float, first: int = 0) -> Explanation:
        """The last of the statements that most magnify an error of this size in their operands."""
        numbers = range(first, len(self._statements))
        errors = {number: self._error(self._altered(Change(at=number, error=came_in))) for number in numbers}
        errors = {number: error for number, error in errors.items() if native.is_jump(came_in, error)}
        if not errors:
            return Explanation()
        number = max(number for number, error in errors.items() if not native.is_jump(error, max(errors.values())))
        of_terms = self._error(self._altered(Change(at=number, error=came_in, only_terms=True)))
        if not native.is_jump(came_in, of_terms):
            return self._at(number, "")
        evidence = f"Terms cancel in this line: an error of {came_in:.3g} in them becomes {errors[number]:.3g}."
        return self._at(number, evidence, "cancels")
