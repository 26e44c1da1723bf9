"""The state that some Python code can reach: to put it back after a trial, or to tell whether it has changed."""

import collections
import contextlib
import functools
import itertools
import logging
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from .markers import stack_markers

_CONTAINERS = (dict, list, set, collections.deque)
_LEFT_ALONE = (types.ModuleType, logging.Logger, torch.utils.data.Dataset, torch.utils.data.DataLoader)
_ITERATORS: tuple[type, ...] = (itertools.count, itertools.cycle, types.GeneratorType)
_ITERATORS += (type(iter([0])), type(iter((0,))), type(iter(range(0))))
_MOST_ITEMS = 100_000
"""A longer container holds data, and its items are not looked into."""


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = [torch.accelerator.current_device_index()] if accelerator else []
    try:
        with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cpu"):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


def _generator_access(value: object) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """What reads and what sets its state, if it is a generator of torch's, NumPy's or Python's."""
    if isinstance(value, torch.Generator | numpy.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, numpy.random.Generator):
        return lambda: value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state")
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    return None


def _is_programs(module: str | None) -> bool:
    """Whether that is the user's own code, rather than a library's."""
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module != "builtins" and "-packages/" not in file and stack_markers().is_users(file)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _has_state(value: object) -> bool:
    """Among the objects of libraries, those of training say so by their state_dict: not files, queues or loggers."""
    kind = type(value)
    return hasattr(kind, "state_dict") or isinstance(value, types.SimpleNamespace) or _is_programs(kind.__module__)


def _holds(container: Any, content: Any) -> bool:
    pairs = (container.items(), content.items()) if isinstance(content, dict) else (zip(container), zip(content))
    return len(container) == len(content) and all(
        a is b for now, then in zip(*pairs, strict=True) for a, b in zip(now, then, strict=True)
    )


def _refill(container: Any, content: Any) -> None:
    kind: Any = next(each for each in (collections.OrderedDict, *_CONTAINERS) if isinstance(container, each))
    kind.clear(container)
    if isinstance(content, dict):
        for key, item in content.items():
            kind.__setitem__(container, key, item)
    else:
        (kind.update if kind is set else kind.extend)(container, content)


def _position(iterator: Any) -> object:
    """None where that cannot be told."""
    return repr(iterator) if isinstance(iterator, itertools.count) else operator.length_hint(iterator) or None


def _bits(state: Any) -> bytes:
    """Of a generator."""
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


class State:
    """All that can be reached from some objects: through containers, attributes, closures and the globals they name."""

    def __init__(self, *roots: object, keeps_tensors: bool = True) -> None:
        self._keeps_tensors = keeps_tensors
        self._seen: dict[int, object] = {}
        self._parts: list[tuple[Callable[[], bool], Callable[[], object]]] = []
        """For each, whether it is as it was, and what makes it so."""
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]] = []
        self.add(*roots)

    def add_globals(self, code: types.CodeType, table: dict[str, Any]) -> None:
        self.add(*self._keep_globals(code, table))

    def add(self, *roots: object) -> None:
        """What is known already keeps the state that it had then."""
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if id(value) not in self._seen and not isinstance(value, (int, float, str, *_LEFT_ALONE)):
                self._seen[id(value)] = value
                waiting += self._keep(value)

    def _keep(self, value: Any) -> list[object]:
        """Returns what it refers to."""
        if isinstance(value, torch.Tensor):
            return self._keep_tensor(value) if self._keeps_tensors else []
        if generator := _generator_access(value):
            (read, write), then = generator, generator[0]()
            self._parts.append((lambda: _bits(read()) == _bits(then), lambda: write(then)))
        elif isinstance(value, (*_CONTAINERS, tuple)) and (self._keeps_tensors or len(value) <= _MOST_ITEMS):
            content: Any = dict(value) if isinstance(value, dict) else list(value)
            self._parts.append((lambda: _holds(value, content), lambda: _refill(value, content)))
            return list(content.values() if isinstance(value, dict) else content) * (len(content) <= _MOST_ITEMS)
        elif isinstance(value, type):
            return self._keep_class(value) if _is_programs(value.__module__) else []
        elif isinstance(value, _ITERATORS) and not self._keeps_tensors:  # it cannot be put back
            position = _position(value)
            self._parts.append((lambda: position is not None and _position(value) == position, lambda: None))
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            return [value.__self__]
        elif isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        elif isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        elif isinstance(value, types.FunctionType):
            return self._keep_function(value) if _is_programs(value.__globals__.get("__name__")) else []
        elif _has_state(value) and hasattr(value, "__dict__"):
            return [vars(value), type(value)]
        return []

    def _keep_tensor(self, tensor: torch.Tensor) -> list[object]:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_inference() or tensor.grad_fn is not None:
            return []
        self._tensors.append((tensor, tensor.data, tensor.detach().to("cpu", copy=True), tensor.grad))
        return [tensor.grad]

    def _keep_function(self, function: types.FunctionType) -> list[object]:
        found: list[object] = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                found.append(cell.cell_contents)
                self._keep_cell(cell, found[-1])
        return found + self._keep_globals(function.__code__, function.__globals__)

    def _keep_class(self, kind: type) -> list[object]:
        then = {name: each for name, each in vars(kind).items() if not name.startswith("_abc_")}

        def changed() -> list[str]:
            return [name for name in then if vars(kind).get(name) is not then[name]]

        def put_back() -> None:
            for name in changed():
                setattr(kind, name, then[name])

        self._parts.append((lambda: not changed(), put_back))
        return [*then.values(), *kind.__bases__]

    def _keep_cell(self, cell: types.CellType, then: object) -> None:
        self._parts.append((lambda: cell.cell_contents is then, lambda: setattr(cell, "cell_contents", then)))

    def _keep_globals(self, code: types.CodeType, table: dict[str, Any]) -> list[object]:
        then = {name: table[name] for name in _names_in(code) & table.keys()}
        self._parts.append((lambda: all(table.get(name) is then[name] for name in then), lambda: table.update(then)))
        return list(then.values())

    def has_changed(self) -> bool:
        """Apart from the values of tensors."""
        return not all(is_same() for is_same, _ in self._parts)

    def restore(self) -> None:
        for is_same, put_back in self._parts:
            if not is_same():
                put_back()
        for tensor, memory, values, gradient in self._tensors:
            is_plain = type(memory) is torch.Tensor and memory.layout == torch.strided
            if not (is_plain and _have_same_bits(memory.cpu(), values)):  # it may be expanded, or mapped read-only
                memory.copy_(values)
            tensor.data, tensor.grad = memory, gradient
        torch.clear_autocast_cache()


def _have_same_bits(*pair: torch.Tensor) -> bool:
    return torch.equal(*(each.resolve_conj().contiguous().flatten().view(torch.uint8) for each in pair))
