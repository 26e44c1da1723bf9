"""What is fuzzed, and how it is called on a case."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from freebench._capture.trials.restoring import restoring
from freebench._core.models import named_modules
from freebench._core.nests import floating_tensors, map_tensors, named_leaves
from freebench._core.patches import patched
from freebench._core.state import State
from freebench._engine import native

from .case import GRADIENT, Case, Memory

Function = Callable[..., Any]


def _names_of(function: Function, inputs: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    try:
        parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    for index, each in enumerate(inputs):
        own = each if isinstance(each, Mapping) else {names[index] if index < len(names) else f"args[{index}]": each}
        for name, part in own.items():
            yield from named_leaves(part, looks_into_objects=False, path=str(name))


def _leaves_behind(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those whose gradients a backward pass from these would set."""
    waiting, seen = [each.grad_fn for each in tensors], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


class Subject:
    def __init__(
        self,
        function: Function,
        inputs: tuple[Any, ...],
        *,
        call: Function | None = None,
        reference: Function | None = None,
        is_kernel: bool = False,
    ) -> None:
        """`call` takes the inputs in the function's stead. A kernel also gets other sizes and layouts."""
        self.function, self.call, self.reference, self.is_kernel = function, call or function, reference, is_kernel
        self.model = function if isinstance(function, torch.nn.Module) else None
        self.modules = named_modules([("", self.model)]) if self.model else {}
        self._inputs, self._state = inputs, State(function, call, reference, inputs)
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for name, each in _names_of(function, inputs):
            if isinstance(each, torch.Tensor):
                found.setdefault(id(each), (name, each))
        self._indices = {key: index for index, key in enumerate(found)}
        self.names = [name for name, _ in found.values()]
        self.given = Case(tuple(each.detach() for _, each in found.values()))
        self.wants_gradients = [each.requires_grad for _, each in found.values()]

    def nest(self, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
        """The inputs, with these in place of their tensors."""
        nest: tuple[Any, ...] = map_tensors(lambda each: tensors[self._indices[id(each)]], self._inputs)
        return nest

    def laid_out(self, case: Case, memory: Memory | None) -> list[torch.Tensor]:
        """Fresh copies of its tensors."""
        copies = [
            memory.placed(f"`{self.names[index]}`", each, case.layouts.get(index)) if memory else each.clone()
            for index, each in enumerate(case.tensors)
        ]
        return [each.requires_grad_(self.wants_gradients[i] and i not in case.frozen) for i, each in enumerate(copies)]

    def memory_for(self, case: Case) -> Memory | None:
        return Memory(case.is_stale) if self.is_kernel else None

    def _keep(self, *found: object) -> None:
        native.run_unseen(lambda: self._state.add(*found))

    @contextmanager
    def trying(self, case: Case) -> Iterator[None]:
        """Gives the model the case's weights. Afterwards all is as it was."""
        with restoring(self._state, self._keep), torch.enable_grad() if any(self.wants_gradients) else nullcontext():
            for path, factor in case.weights.items():
                for each in self.modules[path].parameters(recurse=False):
                    each.data = each.data * factor if each.is_floating_point() else each.data
            yield

    def results(
        self, function: Function, case: Case, tensors: list[torch.Tensor], memory: Memory | None
    ) -> list[torch.Tensor]:
        """The function's results, and then the gradients of its inputs and parameters."""
        passes: list[None] = []

        def from_no_gradients(original: Function, roots: Any, *args: Any, **kwargs: Any) -> Any:
            if not passes:
                leaves = _leaves_behind(floating_tensors(roots))
                self._keep(*(each for each in leaves if all(each is not own for own in tensors)))
                for each in leaves:
                    each.grad = None
            passes.append(None)
            return original(roots, *args, **kwargs)

        allocating: AbstractContextManager[None] = memory.allocating() if memory else nullcontext()
        with patched(torch.autograd, "backward", from_no_gradients), allocating:
            returned = function(*self.nest(tensors))
            results = [each for _, each in named_leaves(returned) if isinstance(each, torch.Tensor)]
            loss = returned.get("loss") if isinstance(returned, Mapping) else None
            roots = [each for each in floating_tensors(results if loss is None else loss) if each.requires_grad]
            if roots and not passes:
                # A kernel may use its result as the buffer of its gradient.
                results = [each.detach().clone() for each in results] if memory else results
                torch.autograd.backward(roots, self._gradients_of(roots, case, memory))
        leaves = [*tensors, *(function.parameters() if isinstance(function, torch.nn.Module) else ())]
        if not passes:
            return results
        return results + [
            torch.zeros_like(each) if each.grad is None else each.grad for each in leaves if each.requires_grad
        ]

    def _gradients_of(self, roots: list[torch.Tensor], case: Case, memory: Memory | None) -> list[torch.Tensor]:
        """Ones would hide the gradient of anything that is normalised. Every dtype holds these exactly."""
        made: list[torch.Tensor] = []

        def make() -> None:
            chance = torch.Generator().manual_seed(0)
            for root in roots:
                drawn = (
                    torch.randint(32, 97, root.shape, generator=chance, device="cpu")
                    .div(64)
                    .to(root.device, root.dtype)
                )
                made.append(drawn.fill_(1) if root.numel() == 1 and not self.is_kernel else drawn)

        native.run_unseen(make)
        layout = case.layouts.get(GRADIENT)
        return [memory.placed("a result's gradient", each, layout) for each in made] if memory else made
