"""A call of a program's model, kept so that it can be made again on other inputs."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from freebench._core.nests import fresh_copies, parts_of
from freebench._engine import native

from .subject import Subject


def _own(argument: object) -> object:
    """A library's object, such as a cache, is the program's still, and a call may change it."""
    is_object = parts_of(argument, looks_into_objects=False) is None and parts_of(argument) is not None
    return copy.deepcopy(argument) if is_object else argument


class ModelCall:
    def __init__(self, model: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._model, self._inputs = getattr(model, "_orig_mod", model), list[Any]()
        native.run_unseen(lambda: self._inputs.extend(fresh_copies((*arguments, keywords))))
        kinds = {"cpu", *(each.device.type for each in model.parameters())}
        kinds = {each for each in kinds if torch.amp.is_autocast_available(each) and torch.is_autocast_enabled(each)}
        self._autocast = {each: torch.get_autocast_dtype(each) for each in kinds}
        self._has_gradients = torch.is_grad_enabled()

    def subject(self) -> Subject:
        return Subject(self._model, tuple(self._inputs), call=self._call)

    def _call(self, *inputs: Any) -> Any:
        """A compiled model would be compiled again."""
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._has_gradients))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            return self._model(*map(_own, inputs[:-1]), **{name: _own(each) for name, each in inputs[-1].items()})


def after_this_call(model: torch.nn.Module, then: Callable[[ModelCall], None]) -> RemovableHandle:
    """For a hook that runs before the call, which is not given its keywords."""

    def hook(_model: object, arguments: tuple[Any, ...], keywords: dict[str, Any], _result: object) -> None:
        handle.remove()
        then(ModelCall(model, arguments, keywords))

    handle = model.register_forward_hook(hook, with_kwargs=True)
    return handle
