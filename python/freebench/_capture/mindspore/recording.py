"""Hands calls and cells to the engine's recorder.

That reads gradients from torch's graph. So each call is one node there, whose backward gives what MindSpore's gave.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import mindspore
import torch

from freebench._capture.module_hooks import plain, records_modules, save
from freebench._core.failures import counting_failure
from freebench._core.nests import map_items
from freebench._engine import native

from .host import CellHost
from .interception import Call
from .mirrors import copy_of, is_floating, tensors_in

_CALLS = "MindSpore calls"
Edge = tuple[Any, int]
"""A node of MindSpore's graph by its id, and one of its results."""


def _edge_of(tensor: Any) -> Edge | None:
    node = tensor._grad_node if is_floating(tensor) and tensor._requires_grad else None
    return None if node is None else (node._unique_id(), tensor._output_index)


def _leaves(tensors: Sequence[Any]) -> list[torch.Tensor]:
    return [copy_of(each).requires_grad_(is_floating(each) and each._requires_grad) for each in tensors]


def _replaced(value: object, tensors: Sequence[torch.Tensor]) -> Any:
    remaining = iter(tensors)
    return map_items(lambda _: next(remaining), value, mindspore.Tensor)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, outputs: list[torch.Tensor], gradients: dict[int, torch.Tensor], *inputs: Any) -> Any:
        context.gradients, context.count = gradients, len(inputs)
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        return None, None, *map(context.gradients.get, range(context.count))


class _Gradients:
    """What passes through the part of MindSpore's graph that one call has made."""

    def __init__(self, waiting: list["_Gradients"], inputs: list[Edge | None]) -> None:
        self._waiting, self._edges = waiting, inputs
        self.of_inputs: dict[int, torch.Tensor] = {}
        self._of_outputs: dict[int, torch.Tensor] = {}
        self.outputs: Sequence[torch.Tensor] = ()

    def follow(self, results: list[Any], first_node: int) -> None:
        ends = {edge[0] for edge in self._edges if edge}
        pending, seen = collections.deque(), set()  # type: ignore[var-annotated]
        for index, result in enumerate(results):
            if (edge := _edge_of(result)) and edge[0] not in ends and not result._grad_node.is_leaf():
                result._grad_node.register_hook(functools.partial(self._arrived, index, edge[1]))
                pending.append(result._grad_node)
        while pending:
            node = pending.popleft()
            if (
                node._unique_id() in seen
                or node._unique_id() in ends
                or node.is_leaf()
                or node._sequence_nr() < first_node
            ):
                continue
            seen.add(node._unique_id())
            edges = [each and (each._unique_id(), slot) for each, slot in node.next_functions]
            if targets := {
                position: self._edges.index(edge) for position, edge in enumerate(edges) if edge and edge in self._edges
            }:
                node.register_hook(functools.partial(self._left, targets))
            pending.extend(each for each, _ in node.next_functions if each)

    def _arrived(self, index: int, slot: int, _gradients: Any, cotangents: Any) -> None:
        with counting_failure(_CALLS):
            if cotangents[slot] is not None:
                self._of_outputs[index] = copy_of(cotangents[slot])
                self._end_after_others()

    def _left(self, targets: dict[int, int], gradients: Any, _cotangents: Any) -> None:
        with counting_failure(_CALLS):
            for position, index in targets.items():
                if gradients[position] is not None:
                    part, before = copy_of(gradients[position]), self.of_inputs.get(index)
                    self.of_inputs[index] = (
                        part if before is None else native.run_unseen(functools.partial(part.add, before))
                    )
            self._end_after_others()

    def _end_after_others(self) -> None:
        if self in self._waiting:
            self._waiting.remove(self)
        self._waiting.append(self)

    def replay(self) -> None:
        cotangents, self._of_outputs = self._of_outputs, {}
        if cotangents:
            torch.autograd.backward([self.outputs[index] for index in cotangents], [*cotangents.values()])
        self.outputs = ()


class Recorder:
    def __init__(self, session: native.Session, host: CellHost, options: native.Options) -> None:
        self._session, self._host = session, host
        self._records_cells, self._records_functions = records_modules(options), options.level in ("L1", "mix")
        self._records_backward = options.stage != "forward"
        self._waiting: list[_Gradients] = []
        self.aside: Callable[[], Any]

    def function(self, call: Call) -> Any:
        if not self._records_functions:
            return call.function(*call.arguments, **call.keywords)
        proceed = functools.partial(call.function, *call.arguments, **call.keywords)
        return self._recorded(call.name, call.module, call, proceed, (call.arguments, call.keywords, {}))

    def cell(self, cell: Any, path: str, proceed: Callable[[], Any], arguments: object, keywords: object) -> Any:
        if not self._records_cells:
            return proceed()
        parameters = {name: each for name, each in cell._params.items() if each is not None}
        return self._recorded(type(cell).__name__, path, None, proceed, (arguments, keywords, parameters))

    def _recorded(
        self, name: str, module: str | None, call: Call | None, proceed: Callable[[], Any], values: tuple[object, ...]
    ) -> Any:
        if not self._session.is_checking():
            return proceed()
        inputs, result = None, None
        with counting_failure(_CALLS), self.aside(), self._host.at(module, call):
            given = tensors_in(values)
            leaves, gradients = _leaves(given), _Gradients(self._waiting, [*map(_edge_of, given)])
            # A node is made after those that it takes from, so none of the call's own is before these.
            numbers = [
                each._grad_node._sequence_nr() for each in given if _edge_of(each) and not each._grad_node.is_leaf()
            ]
            arguments, keywords, parameters = map(plain, _replaced(values, leaves))
            self._session.begin_module(name, "", arguments, keywords, parameters, call is not None)
            inputs = leaves
        try:
            result = proceed()
        finally:
            if inputs is not None:
                outputs = None
                with counting_failure(_CALLS), self.aside():
                    outputs = self._outputs(result, inputs, gradients, max(numbers, default=-1) + 1)
                self._session.end_module(outputs)
        return result

    def _outputs(self, result: object, inputs: list[torch.Tensor], gradients: _Gradients, first_node: int) -> object:
        results = tensors_in(result)
        copies = [copy_of(each) for each in results]
        if self._records_backward and any(map(_edge_of, results)):
            anchor = native.run_unseen(lambda: torch.empty(0, requires_grad=True))  # a cell may have no such input
            gradients.outputs = copies = native.run_unseen(
                lambda: _Node.apply(copies, gradients.of_inputs, *inputs, anchor)
            )
            gradients.follow(results, first_node)
        return plain(_replaced(result, copies))

    def save(self, variable: object, name: str, save_backward: bool) -> None:
        with self.aside():
            given = tensors_in(variable)
            leaves = _leaves(given)
            save(self._session, _replaced(variable, leaves), name, save_backward)
            if save_backward and self._session.is_checking() and any(map(_edge_of, given)):
                gradients = _Gradients(self._waiting, [])
                gradients.outputs = leaves
                for index, each in enumerate(given):
                    if _edge_of(each):
                        each.register_hook(lambda gradient, index=index: gradients._arrived(index, 0, None, [gradient]))

    def flush(self) -> None:
        waiting, self._waiting[:] = self._waiting[:], []
        for each in waiting:
            with counting_failure(_CALLS):
                native.run_unseen(each.replay)
