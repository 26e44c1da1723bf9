"""Shows each call to the engine as an opaque call, which it may run again on other tensors.

Note [No kernel may fail]
When a kernel fails, MindSpore drops the graph that it is recording, and restarts the streams of its random kernels.
So nothing runs in float64, which many kernels lack. And second runs wait for the end of a gradient's pass, but for
those of handler "fix".
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import mindspore
import torch

from freebench._core.failures import counting_failure, unseen
from freebench._core.markers import users_lines
from freebench._core.nests import map_items
from freebench._core.opaque import Frame
from freebench._engine import native

from . import mirrors
from .host import CellHost
from .interception import Call
from .mirrors import FLOATING, WIDE, is_floating, tensors_in

_CALLS = "MindSpore calls"


def _with_tensors(value: Any, tensors: Sequence[Any], bits: int = 0) -> Any:
    remaining = iter(tensors)

    def given(each: Any) -> Any:
        if isinstance(each, mindspore.Tensor):
            return next(remaining)
        return WIDE[bits] if bits and isinstance(each, mindspore.Type) and each in FLOATING else each

    return map_items(given, value)


class _Forward:
    """Runs a call on copies, so that whatever it writes is not the program's."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.bits = 0
        """Of its last run, if that has succeeded."""

    def results(self, tensors: Sequence[Any], bits: int) -> Any:
        arguments, keywords = _with_tensors((self._call.arguments, self._call.keywords), tensors, bits)
        return self._call.function(*arguments, **keywords)

    def made(self, tensors: list[Any], bits: int) -> list[Any]:
        with mindspore._no_grad():
            return tensors_in(self.results(tensors, bits))

    def run(self, tensors: list[torch.Tensor], bits: int) -> list[torch.Tensor] | str:
        if bits > 32 or (bits and "attention" in self._call.name.lower()):  # Ascend has those in 16 bits alone
            return "no kernel"
        originals = tensors_in((self._call.arguments, self._call.keywords))
        copies = [
            mindspore.Parameter(mirrors.from_torch(each), requires_grad=False)
            if isinstance(original, mindspore.Parameter)
            else mirrors.from_torch(each)
            for each, original in zip(tensors, originals, strict=True)
        ]
        try:
            made = [mirrors.copy_of(each) for each in self.made(copies, bits)]
        except (TypeError, RuntimeError, ValueError):
            if not bits:
                raise
            return "no kernel"
        self.bits = bits
        return made

    def study(self, tensors: list[torch.Tensor], result: int, came_in: float) -> None:
        return None


class _Backward(_Forward):
    """The gradients of a call's inputs, for the cotangents that the program's backward pass has brought."""

    def __init__(self, call: Call, needs: list[int]) -> None:
        super().__init__(call)
        self._needs = needs
        self.cotangents: dict[int, torch.Tensor] = {}

    def made(self, tensors: list[Any], bits: int) -> list[Any]:
        def weighted(*given: Any) -> Any:
            results = tensors_in(self.results([each * 1 if is_floating(each) else each for each in given], bits))
            return sum(
                (results[index] * mirrors.from_torch(each).astype(results[index].dtype)).sum()
                for index, each in self.cotangents.items()
            )

        return tensors_in(mindspore.grad(weighted, tuple(self._needs))(*tensors))


class Checker:
    def __init__(self, session: native.Session, host: CellHost, options: native.Options) -> None:
        self._session, self._host = session, host
        self._fixes, self._has_twins = options.handler == "fix", options.perturb == "shadow"
        self._wants_backward = options.stage != "forward" and not self._fixes
        self._waiting: list[Callable[[], None]] = []

    def cell(self, cell: Any, path: str, proceed: Callable[[], Any], arguments: object, keywords: object) -> Any:
        return proceed()

    def function(self, call: Call) -> Any:
        given, inputs = tensors_in((call.arguments, call.keywords)), None
        if native.opaque_mode() != native.Mode.NOTHING:
            with counting_failure(_CALLS):
                inputs = [mirrors.mirror_of(each) for each in given]
        result = call.proceed()
        if inputs is not None and tensors_in(result):
            with counting_failure(_CALLS):
                return self._checked(call, given, inputs, result)
        return result

    def _checked(self, call: Call, given: list[Any], inputs: list[torch.Tensor], result: Any) -> Any:
        # It keeps only what tells a tensor from a parameter: the graph will hold it, and it must not hold the graph.
        stand_ins = [each if isinstance(each, mindspore.Parameter) else mindspore.Tensor(0) for each in given]
        arguments, keywords = _with_tensors((call.arguments, call.keywords), stand_ins)
        call = dataclasses.replace(call, arguments=arguments, keywords=keywords)
        outputs, code = tensors_in(result), _Forward(call)
        copies = [mirrors.bind(each, mirrors.copy_of(each)) for each in outputs]
        show = functools.partial(self._show, call, (*next(iter(users_lines()), ("", 0)), ""), inputs)
        if not self._fixes:
            self._waiting.append(functools.partial(show, code, copies))
            self._await_backward(call, given, outputs, show)
            return result
        show(code, copies)
        if not code.bits:
            return result
        if all(mirrors.have_same_bits(mirrors.copy_of(each), was) for each, was in zip(given, inputs, strict=True)):
            return self._fixed(code, given, result, copies)
        unseen["fixes of MindSpore calls that write"] += 1
        return result

    def _show(
        self, call: Call, line: Frame, inputs: list[torch.Tensor], code: _Forward, made: list[torch.Tensor] | None
    ) -> None:
        """Without `made`, it is a backward, whose first run is still to be made."""

        def proceed() -> Any:
            return native.run_unseen(lambda: code.run(inputs, 0)) if made is None else made

        with self._host.at(call.module, call, line, is_backward=made is None):
            native.call_opaque(call.name, native.Sort.KERNEL, ([], inputs, []), code, proceed, call.skip, "")

    def _fixed(self, code: _Forward, given: list[Any], result: Any, copies: list[torch.Tensor]) -> Any:
        """The wide call is made once more, on the program's own tensors, so that backward goes through it."""
        outputs = tensors_in(result)
        wide = tensors_in(
            code.results([mirrors.widened(each, code.bits) if is_floating(each) else each for each in given], code.bits)
        )
        fixed = [each.astype(output.dtype) for each, output in zip(wide, outputs, strict=True)]
        for tensor, copy, source in zip(fixed, copies, wide, strict=True):
            mirrors.bind(tensor, copy, source if self._has_twins and source is not tensor else None)
        return _with_tensors(result, fixed)

    def _await_backward(self, call: Call, given: list[Any], outputs: list[Any], show: Callable[..., None]) -> None:
        needs = [index for index, each in enumerate(given) if is_floating(each) and each._requires_grad]
        ends = {index: each for index, each in enumerate(outputs) if is_floating(each) and each._requires_grad}
        if not (self._wants_backward and needs and ends):
            return
        if self._has_twins or call.skip:
            unseen[f"MindSpore backwards, {'with ' + call.skip if call.skip else 'under the shadow'}"] += 1
            return
        backward = _Backward(call, needs)

        def arrived(index: int, slot: int, _gradients: Any, cotangents: Any) -> None:
            with counting_failure(_CALLS):
                if cotangents[slot] is not None:
                    self._waiting += [functools.partial(show, backward, None)] * (not backward.cotangents)
                    backward.cotangents[index] = mirrors.copy_of(cotangents[slot])

        for index, output in ends.items():
            if not output._grad_node.is_leaf():  # a weight that came back as it was would keep the hook for good
                output._grad_node.register_hook(functools.partial(arrived, index, output._output_index))

    def flush(self) -> None:
        waiting, self._waiting = self._waiting[::-1], []
        while waiting:
            with counting_failure(_CALLS):
                waiting.pop()()
