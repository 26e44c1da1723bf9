"""Runs the user's callables for the engine: each from the same random state, and with results of the same shapes."""

import enum
import functools
import types
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

from freebench._core.nests import named_leaves
from freebench._core.patches import patched
from freebench._core.state import generators_kept
from freebench._engine import native


def _with_exact_twin(position: int, original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """These round Python's numbers before any operator sees them. A copy of the exact ones gives the twin."""
    made = original(*args, **kwargs)
    data = args[position] if position < len(args) else kwargs.get("data")
    is_literal = isinstance(data, float | int | list | tuple) and not torch.compiler.is_compiling()
    if is_literal and type(made) is torch.Tensor and made.is_floating_point() and made.is_cpu and made.itemsize < 8:
        exact = torch.asarray(data, dtype=torch.float64, device="cpu")
        if torch.equal(exact.to(made.dtype), made):
            made.data.copy_(exact)
    return made


@contextmanager
def _literals_exact() -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, position in (torch, "tensor", 0), (torch, "as_tensor", 0), (torch.Tensor, "new_tensor", 1):
            stack.enter_context(patched(owner, name, functools.partial(_with_exact_twin, position)))
        yield


def _with_arrays(result: object) -> object:
    """A list of numbers is one result, as the tensor was that `tolist` made it of."""
    if type(result) is dict:
        return {key: _with_arrays(each) for key, each in result.items()}
    if type(result) is not list and type(result) is not tuple:
        return result
    parts: list[Any] = [_with_arrays(each) for each in result]
    is_array = type(result) is list and all(isinstance(each, float | numpy.ndarray) for each in parts)
    return numpy.array(parts) if is_array and len({numpy.shape(each) for each in parts}) == 1 else parts


_NO_RESULTS = (type(None), type, torch.dtype, torch.device, torch.nn.Module, types.FunctionType, types.ModuleType)


def _as_tensor(leaf: object) -> torch.Tensor:
    """A text is compared by its checksum. Raises TypeError."""
    if isinstance(leaf, str | bytes | range | enum.Enum):
        return torch.tensor(list(zlib.crc32(ascii(leaf).encode()).to_bytes(4, "little")))
    return leaf if isinstance(leaf, torch.Tensor) else torch.from_numpy(numpy.array(leaf))


def _tensors_in(name: str, result: object) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for path, leaf in sorted(dict(named_leaves(result)).items()):
        try:
            tensors |= {} if isinstance(leaf, _NO_RESULTS) else {path: _as_tensor(leaf)}
        except (TypeError, ValueError):
            raise ValueError(
                f"{name}: its result{path} is a {type(leaf).__name__}, whose values cannot be read; "
                "return the tensors within it"
            ) from None
    return tensors


class Programs:
    def __init__(self, session: native.Session) -> None:
        self._session = session
        self._first: tuple[str, dict[str, list[int]]] | None = None

    def of(self, name: str, function: Callable[[], object]) -> Callable[[], list[torch.Tensor]]:
        def program() -> list[torch.Tensor]:
            # A recomputation that stops early leaves its last result without a twin.
            with generators_kept(), _literals_exact(), set_checkpoint_early_stop(False):
                self._session.resume()
                try:
                    result = function()
                finally:
                    self._session.pause()
            tensors = _tensors_in(name, _with_arrays(result))
            if not any(each.numel() for each in tensors.values()):
                raise ValueError(
                    f"{name}: it returned {type(result).__name__} with no values; return the tensors to compare"
                )
            self._require_shapes(name, {path: list(each.shape) for path, each in tensors.items()})
            return list(tensors.values())

        return program

    def _require_shapes(self, name: str, shapes: dict[str, list[int]]) -> None:
        first_name, first = self._first = self._first or (name, shapes)
        for path in first | shapes:
            if first.get(path) != shapes.get(path):
                ours, theirs = (f"the shape {each[path]}" if path in each else "no tensor" for each in (shapes, first))
                other = first_name if first_name != name else "an earlier call"
                raise ValueError(
                    f"{name}: its result{path} has {ours}, where that of {other} has {theirs}; "
                    "slice or reshape them, so that they hold the same things"
                )
