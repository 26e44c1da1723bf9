"""The calls of compiled regions."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from freebench._core import _torch
from freebench._core.failures import counting_failure, unseen
from freebench._core.nests import items_in
from freebench._core.opaque import WIDE, Explain, source_at
from freebench._engine import native

from . import narrowing
from .eager import Draws, function_of, source_of, widening
from .graphs import ATTRIBUTE, Graph, Statement

Compiled = Callable[[list[Any]], Any]
_MOST_REHEARSALS = 3
_NAMES = ("compiled.region", "compiled.backward")


def _storage(value: object) -> int | None:
    return value.untyped_storage()._cdata if isinstance(value, torch.Tensor) else None


class Region:
    """One compiled graph, ready to be run eagerly."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.name = _NAMES[graph["is_backward"]]
        self.statements = [Statement(*each) for each in graph["statements"]]
        self.sources = [source_at(each.frames, each.module) for each in self.statements]
        self.source_of = {each.name: source for each, source in zip(self.statements, self.sources, strict=True)}
        self.results = [*(each or "None" for each in graph["outputs"]), *(value for _, value in graph["updates"])]
        inputs = [*graph["inputs"], *graph["constants"]]
        self._function = function_of(source_of(self.statements, inputs, self.results, marks=True))
        self.keeps_inputs = True
        """Backward may use its inputs as scratch memory. They are copied in the first call, and after a fault."""
        self.draws = any(each.draws for each in self.statements)
        self.rehearsals: collections.Counter[str] = collections.Counter()
        """After a scan, by which of the results were not finite. Those of a healthy model may never be."""

    def run(self, inputs: Sequence[Any], draws: Draws, **options: Any) -> list[Any]:
        try:
            with (
                _torch.require("DisableTorchFunction")(),
                torch.no_grad(),
                _torch.require("_DisableAutocast")(),
                _torch.require("_disable_current_modes")(),
            ):
                values = [*inputs, *self.graph["constants"].values()]
                return self._function(*values, draws=draws, **{"at": lambda _: None, **options})
        finally:
            native.set_source(None)

    def is_visible(self, output: int) -> bool:
        return self.graph["is_backward"] or self.graph["is_inference"] or output in self.graph["visible"]


class _Rehearsal:
    """One call under the shadow."""

    def __init__(self, region: Region, inputs: list[Any], draws: Draws) -> None:
        self._region, self._draws = region, draws
        self._given = {_storage(each) for each in inputs}
        self._targets = [inputs[index] for index, _ in region.graph["updates"]]
        native.claim_region()
        self._eager = region.run(inputs, self._draws, at=lambda index: native.set_source(region.sources[index]))
        may_change = range(len(inputs)) if region.graph["is_backward"] else [i for i, _ in region.graph["updates"]]
        self._inputs: list[Any] | None = None
        if region.keeps_inputs or not may_change:
            copy = functools.partial(narrowing.copies, inputs, may_change)
            self._inputs = native.run_unseen(copy)
        region.keeps_inputs = False
        self._result = ""

    def hand_over(self, outputs: Sequence[Any], updates: bool = True) -> None:
        """Gives each compiled result the twin of the eager one."""
        region, pairs = self._region, []
        for index, (ours, eager) in enumerate(zip([*outputs, *self._targets], self._eager, strict=True)):
            is_update = index >= len(outputs)
            if isinstance(eager, torch.Tensor) and (updates if is_update else _storage(eager) not in self._given):
                pairs.append((index, ours, eager.expand_as(ours), is_update))
        self._eager.clear()
        native.forget_values([ours for _, ours, _, is_update in pairs if not is_update])
        try:
            for index, ours, eager, is_update in sorted(pairs, key=lambda each: region.is_visible(each[0])):
                self._result = region.results[index]
                native.set_source(region.source_of.get(self._result))
                made = [] if is_update else [ours]
                tensors = ([ours] if is_update else [], [eager], list[torch.Tensor]())
                native.call_opaque(region.name, self._sort(index, ours, is_update), tensors, self, made.copy, None, "")
        finally:
            native.set_source(None)
            self._inputs = None

    def _sort(self, index: int, result: torch.Tensor, is_update: bool) -> native.Sort:
        if is_update or not self._region.is_visible(index):
            return native.Sort.UPDATED if is_update else native.Sort.SAVED
        return native.Sort.LOSS if result.dim() == 0 and not self._region.graph["is_inference"] else native.Sort.OUTPUT

    def run(self, tensors: list[torch.Tensor], bits: int) -> str:
        return "no kernel"  # the engine takes the rehearsal's twins by itself

    def study(self, tensors: list[torch.Tensor], result: int, came_in: float) -> Explain | None:
        if self._inputs is None:
            self._region.keeps_inputs = True
            return None
        graph, statements = self._region.graph, self._region.statements
        values = dict(zip(graph["inputs"], self._inputs, strict=True)) | graph["constants"]
        values |= zip((each.name for each in statements if each.draws), self._draws.drawn, strict=True)
        return narrowing.later([each for each in statements if not each.draws], values, self._result)


class _Whole:
    """One call under a layer that takes one operator at a time. Only what the program sees of it is compared."""

    def __init__(self, region: Region, compiled: Compiled, inputs: list[Any]) -> None:
        self._region, self._compiled = region, compiled
        places = [index for index, each in enumerate(inputs) if isinstance(each, torch.Tensor)]
        written = [index for index, _ in region.graph["updates"]]
        others = [index for index in places if index not in written]
        self.places = (written, [], others) if region.graph["is_backward"] else (written, others, [])
        self._numbers = [None if index in places else each for index, each in enumerate(inputs)]
        self._strides = {index: inputs[index].stride() for index in places}

    def shown(self, outputs: Sequence[Any]) -> list[torch.Tensor]:
        is_shown = self._region.is_visible
        return [each for index, each in enumerate(outputs) if isinstance(each, torch.Tensor) and is_shown(index)]

    def run(self, tensors: list[torch.Tensor], bits: int) -> list[torch.Tensor]:
        inputs, count = list(self._numbers), len(self._region.graph["outputs"])
        for index, tensor in zip([each for some in self.places for each in some], tensors, strict=True):
            inputs[index] = _with_strides(tensor, self._strides[index])
        if not bits:
            return self.shown(self._compiled(inputs))
        results = self._region.run(inputs, Draws(uses_own_generator=False), dtype=widening(WIDE[bits]))
        for target, value in zip(tensors, results[count:], strict=False):
            target.copy_(value)
        return self.shown(results[:count])

    def study(self, tensors: list[torch.Tensor], result: int, came_in: float) -> None:
        return None


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Compiled code counts on them, and a layer may have changed them."""
    if tensor.stride() == strides:
        return tensor
    made = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    made[distinct].copy_(tensor[distinct])
    return made


def _is_cuda_graph(compiled: Any) -> bool:
    return bool(compiled.fx_kwargs.get("cudagraphs") and not compiled.disabled_cudagraphs_reason)


def _region_of(compiled: Any) -> Region | None:
    graph: Graph | None = getattr(compiled, ATTRIBUTE, None)
    if graph is None:
        unseen["compiled regions from before the watch"] += 1
    elif graph["refusal"]:
        unseen[f"compiled regions with {graph['refusal']}"] += 1
    elif _is_cuda_graph(compiled):
        unseen["compiled regions that are CUDA graphs"] += 1
    else:
        if "_freebench_region" not in vars(compiled):
            compiled._freebench_region = Region(graph)
        region: Region = compiled._freebench_region
        return region
    return None


def _scanned(compiled: Any, run: Compiled, inputs: list[Any]) -> Any:
    """One call under catch_nan. Only after a result that is not finite does the graph run eagerly, to find the line."""
    graph: Graph | None = getattr(compiled, ATTRIBUTE, None)
    region, made, is_backward = None, [], True
    with counting_failure("compiled regions"):
        is_backward = graph["is_backward"] if graph else bool(compiled.fx_kwargs.get("is_backward"))
        if graph and not (graph["refusal"] or graph["reuses_inputs"] or _is_cuda_graph(compiled)):
            region = _region_of(compiled)
    kept, draws = list(inputs), Draws(uses_own_generator=region is not None and region.draws)
    written = [inputs[index] for index, _ in graph["updates"]] if graph else []
    others = [each for each in inputs if isinstance(each, torch.Tensor) and not any(each is one for one in written)]

    def proceed() -> list[torch.Tensor]:
        made.append(run(inputs))
        return [each for each in made[0] if isinstance(each, torch.Tensor)]

    may_reuse = graph["reuses_inputs"] if graph else is_backward
    tensors = (written, [], others) if may_reuse else (written, others, [])
    found = native.call_opaque(_NAMES[is_backward], native.Sort.REGION, tensors, None, proceed, None, "")
    # What it has written into its inputs would pass for the cause.
    if region and found and not found[: len(written)].strip("0") and region.rehearsals[found] < _MOST_REHEARSALS:
        region.rehearsals[found] += 1
        with counting_failure("compiled regions"):
            region.keeps_inputs = False
            _Rehearsal(region, kept, draws).hand_over(made[0], updates=False)
    return made[0]


def run_unchecked(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Whatever is allocated while a CUDA graph warms up lies in the graph's pool, and torch raises if it stays."""
    if not native.is_listening():
        return original(*args, **kwargs)
    outputs = native.run_unseen(lambda: original(*args, **kwargs))
    with counting_failure("compiled regions"):
        native.forget_values([each for each in items_in(outputs) if isinstance(each, torch.Tensor)])
    return outputs


def call_region(original: Callable[..., Any], compiled: Any, inputs: list[Any]) -> Any:
    """The program gets the compiled results, from one real call."""
    mode, call = native.opaque_mode(), None
    again = functools.partial(original, compiled)
    if mode == native.Mode.SCANNED:
        return _scanned(compiled, again, inputs)
    if mode != native.Mode.NOTHING:
        with counting_failure("compiled regions"):
            if (region := _region_of(compiled)) is not None:
                is_whole = mode == native.Mode.WHOLE
                call = _Whole(region, again, inputs) if is_whole else _Rehearsal(region, inputs, Draws())
    if call is None:
        return run_unchecked(original, compiled, inputs)
    if isinstance(call, _Rehearsal):
        outputs = native.run_unseen(lambda: original(compiled, inputs))
        with counting_failure("compiled regions"):
            call.hand_over(outputs)
        return outputs

    made: list[Any] = []

    def proceed(shown: Callable[[Sequence[Any]], list[torch.Tensor]] = call.shown) -> list[torch.Tensor]:
        made.append(original(compiled, inputs))
        return shown(made[0])

    written, read, clobbered = ([inputs[index] for index in some] for some in call.places)
    native.call_opaque(call._region.name, native.Sort.REGION, (written, read, clobbered), call, proceed, None, "")
    return made[0]


def count_replay(original: Callable[..., Any], graph: object) -> Any:
    unseen["compiled or captured CUDA graphs that were replayed"] += 1
    return original(graph)
