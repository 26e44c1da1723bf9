"""Shows the engine the calls that a tensor subclass, such as DTensor, makes on the plain tensors within it."""

from collections.abc import Sequence
from typing import Any

import torch

from freebench._core import _torch
from freebench._engine import native


class SubclassMode:
    """A dispatch mode, which the binding pushes for the time of one call on a subclass, if no other is active.

    Within `__torch_dispatch__` torch turns off every dispatch key above Python's, the engine's among them. A mode still
    gets the calls.
    """

    def __torch_dispatch__(
        self, function: Any, types: Sequence[type], args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        count_modes = _torch.find("_len_torch_dispatch_stack")
        if count_modes is None or count_modes():  # the subclass has entered one, as for working out shapes
            return function(*args, **kwargs or {})
        if any(each is not torch.Tensor and each is not torch.nn.Parameter for each in types):
            return NotImplemented
        return native.call_watched(function, args, kwargs or {})
