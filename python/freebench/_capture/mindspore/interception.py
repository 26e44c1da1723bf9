"""MindSpore has no dispatcher to hook, so its functions, methods, primitives and cells are wrapped."""

import collections
import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import mindspore
from mindspore import mint, nn, ops
from mindspore.graph.api import _JitExecutor, _pynative_executor, _PyNativeExecutor

from freebench._core.failures import unseen
from freebench._core.patches import patched
from freebench._engine import native

from .mirrors import tensors_in

_OPERATORS = "add sub mul truediv floordiv mod pow matmul"
_METHODS = {f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")}
_METHODS |= {f"__{name}__" for name in "neg abs getitem lt le gt ge".split()}  # noqa: SIM905
_NOT_ARITHMETIC = re.compile(
    r"^is_(?!close|finite|inf|nan)|numpy|hook|grad|init_data|set_|data_ptr|storage|stride|offload|dlpack|assign_value|indexinfo|"
    r"^(size|dim|ndimension|numel|nelement|item|tolist|element_size|shape|rank|dtype|depend|load)$|empty"
)
_DRAWS = re.compile(
    r"rand|dropout|normal(?!iz)|uniform|bernoulli|multinomial|poisson|(?<![a-z])gamma|shuffle|choice|rrelu|gumbel|exponential|laplace|fractional|sampler"
)
_COMMUNICATES = re.compile(r"\.comm|distributed")


@dataclass
class Call:
    name: str
    """As msprobe spells it, such as "Functional.matmul"."""
    ordinal: int
    module: str | None
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    skip: str | None = None
    """Why it must not run again. That is known once it has run."""

    def proceed(self) -> Any:
        state = mindspore.get_rng_state().asnumpy().tobytes()
        result = self.function(*self.arguments, **self.keywords)
        if mindspore.get_rng_state().asnumpy().tobytes() != state:
            self.skip = "other random draws"
        return result


class Listener(Protocol):
    def flush(self) -> None: ...

    def function(self, call: Call) -> Any: ...

    def cell(self, cell: Any, path: str, proceed: Callable[[], Any], arguments: object, keywords: object) -> Any: ...


@dataclass
class _Thread(threading.local):
    paths: list[str] = field(default_factory=list)
    running: Call | None = None
    is_aside: bool = False


def _why_not_again(name: str, owner: object) -> str | None:
    attributes = owner.attrs if isinstance(owner, ops.Primitive) else {}
    if "group" in attributes or _COMMUNICATES.search(type(owner).__module__):
        return "collective"
    if _DRAWS.search(name.lower()) or attributes.get("side_effect_hidden"):
        return "other random draws"
    is_users = isinstance(owner, ops.Primitive) and (
        isinstance(owner, ops.Custom) or not type(owner).__module__.startswith("mindspore.")
    )
    return "side effects" if is_users or attributes.get("side_effect_io") else None


def _subclasses(base: type) -> set[type]:
    return {base}.union(*map(_subclasses, base.__subclasses__()))


@functools.cache
def _functions() -> list[tuple[object, str, str]]:
    """Each one's owner, its name there, and msprobe's for it."""
    found: list[tuple[object, str, str]] = []
    for owner, prefix in (
        (ops, "Functional"),
        (mint, "Mint"),
        (mint.nn.functional, "MintFunctional"),
        (mindspore.Tensor, "Tensor"),
    ):
        for name in dir(owner):
            value = inspect.getattr_static(owner, name, None)
            is_function = inspect.isfunction(value) or (
                prefix == "Tensor"
                and type(value).__name__ in ("method_descriptor", "wrapper_descriptor", "instancemethod")
            )
            if is_function and (name in _METHODS or not (name.startswith("_") or _NOT_ARITHMETIC.search(name))):
                found.append((owner, name, f"{prefix}.{name}"))
    return found


class Interception:
    def __init__(self, listener: Listener, models: dict[str, Any]) -> None:
        self._listener = listener
        self._paths: dict[int, str] = {}
        self._cells: list[Any] = []  # held, so that their ids are not used again
        self._counts: collections.Counter[str] = collections.Counter()
        self._thread = _Thread()
        self._backward_passes = 0
        self._patches = ExitStack()
        for path, model in models.items():
            self._name_cells(model, path)

    def __enter__(self) -> None:
        patch = self._patches.enter_context
        for owner, name, spelling in _functions():
            patch(patched(owner, name, functools.partial(self._function, spelling)))
        for primitive in _subclasses(ops.Primitive):
            if "__call__" in vars(primitive):
                patch(patched(primitive, "__call__", self._primitive))
        patch(patched(_PyNativeExecutor, "grad", self._backward))
        patch(patched(nn.Cell, "__call__", self._cell))
        patch(patched(nn.Cell, "compile_and_run", self._compiled))
        patch(patched(_JitExecutor, "__call__", self._compiled))

    def __exit__(self, *_: object) -> None:
        self._patches.close()

    def end_step(self) -> None:
        self._counts.clear()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For freebench's own calls."""
        before, self._thread.is_aside = self._thread.is_aside, True
        try:
            yield
        finally:
            self._thread.is_aside = before

    def flush(self) -> None:
        """See Note [No kernel may fail]."""
        if not (self._backward_passes or _pynative_executor.grad_flag()):
            with self.aside():
                self._listener.flush()

    def _backward(self, original: Callable[..., Any], *arguments: Any) -> Any:
        self._backward_passes += 1
        try:
            gradients = original(*arguments)
        finally:
            self._backward_passes -= 1
        self.flush()
        return gradients

    def _name_cells(self, model: Any, path: str) -> None:
        for name, cell in model.cells_and_names():
            if id(cell) not in self._paths:
                self._paths[id(cell)] = ".".join(filter(None, (path, name)))
                self._cells.append(cell)

    def _compiled(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """The compiler reads the source of whatever it finds under a name."""
        unseen["MindSpore graphs"] += 1
        self.__exit__()
        try:
            return original(*arguments, **keywords)
        finally:
            self.__enter__()

    def _primitive(self, original: Callable[..., Any], primitive: Any, *arguments: Any, **keywords: Any) -> Any:
        name = f"Primitive.{primitive.name}"
        if _NOT_ARITHMETIC.search(primitive.name.lower()):
            return original(primitive, *arguments, **keywords)
        return self._call(name, primitive, functools.partial(original, primitive), arguments, keywords)

    def _function(self, name: str, original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return self._call(name, None, original, arguments, keywords)

    def _call(
        self,
        name: str,
        owner: object,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> Any:
        thread = self._thread
        if thread.running and not thread.is_aside:
            thread.running.skip = thread.running.skip or _why_not_again(name, owner)
        takes_code = any(
            callable(each) and not isinstance(each, mindspore.Type) for each in (*arguments, *keywords.values())
        )
        if (
            thread.running
            or thread.is_aside
            or takes_code
            or not native.is_listening()
            or not tensors_in((arguments, keywords))
        ):
            return function(*arguments, **keywords)
        module = thread.paths[-1] if thread.paths else None
        thread.running = Call(
            name, self._counts[name], module, function, arguments, keywords, _why_not_again(name, owner)
        )
        self._counts[name] += 1
        try:
            result = self._listener.function(thread.running)
        finally:
            thread.running = None
        self.flush()
        return result

    def _cell(self, original: Callable[..., Any], cell: Any, /, *arguments: Any, **keywords: Any) -> Any:
        thread = self._thread
        if thread.running or thread.is_aside or not native.is_listening():
            return original(cell, *arguments, **keywords)
        if id(cell) not in self._paths:
            self._name_cells(cell, thread.paths[-1] if thread.paths else "")
        thread.paths.append(self._paths[id(cell)])
        try:
            return self._listener.cell(
                cell, thread.paths[-1], lambda: original(cell, *arguments, **keywords), arguments, keywords
            )
        finally:
            thread.paths.pop()
