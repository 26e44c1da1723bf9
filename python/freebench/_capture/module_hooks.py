"""Tells a recording session of the calls of modules, which the dispatcher does not see."""

import dataclasses
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from freebench._core.messages import warn
from freebench._engine import native

_DEEPEST = 32


def plain(value: object, around: tuple[int, ...] = ()) -> object:
    """Tensors, numbers and texts within lists and dicts. Any other object, and a container within itself, is None."""
    if isinstance(value, torch.Tensor):
        return getattr(value, "_local_tensor", value)  # a DTensor's shard
    if isinstance(value, str | torch.dtype | torch.device):
        return str(value).encode(errors="backslashreplace").decode()
    if isinstance(value, int | float):
        return value if isinstance(value, float) or abs(value) < 2**63 else None
    if id(value) in around or len(around) >= _DEEPEST:
        return None
    around = (*around, id(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {plain(str(key)): plain(item, around) for key, item in value.items()}
    return [plain(item, around) for item in value] if isinstance(value, list | tuple) else None


@contextmanager
def no_warning_of_global_hooks() -> Iterator[None]:
    """A compiled module warns of them, which ends a program that takes warnings for errors.

    `catch_warnings` would also undo the filters that the program sets meanwhile.
    """
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    ours = warnings.filters[0]
    try:
        yield
    finally:
        with suppress(ValueError):
            cast(list[object], warnings.filters).remove(ours)


class ModuleHooks:
    """Each method that registers hooks returns what removes them."""

    def __init__(self, session: native.Session) -> None:
        self._session = session
        self._has_warned = False

    def on_every_module(self) -> ExitStack:
        """Global hooks, since some modules choose other kernels when they have hooks of their own."""

        def before(module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
            if not torch.compiler.is_compiling():  # torch hands such a hook no keywords, but its caller has them
                self._begin(module, "", arguments, sys._getframe(1).f_locals.get("kwargs", {}))

        hooks = ExitStack()
        hooks.enter_context(no_warning_of_global_hooks())
        hooks.enter_context(register_module_forward_pre_hook(before))
        hooks.enter_context(register_module_forward_hook(self._end, always_call=True))
        return hooks

    def on(self, module: torch.nn.Module, name: str) -> ExitStack:
        def before(module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            if not torch.compiler.is_compiling():
                self._begin(module, name, arguments, keywords)

        hooks = ExitStack()
        hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        hooks.enter_context(module.register_forward_hook(self._end, always_call=True, prepend=True))
        return hooks

    def _plain(self, value: object, otherwise: object) -> object:
        try:
            return plain(value) if self._session.is_checking() else otherwise
        except Exception as error:  # the program's own containers may raise anything
            if not self._has_warned:
                self._has_warned = True
                warn(f"could not record the values of a module ({error!r}). The program goes on")
            return otherwise

    def _begin(self, module: torch.nn.Module, name: str, arguments: object, keywords: object) -> None:
        parameters = dict(torch.nn.Module.named_parameters(module, recurse=False, remove_duplicate=False))
        values = self._plain(arguments, []), self._plain(keywords, {}), self._plain(parameters, {})
        self._session.begin_module(type(module).__name__, name, *values, False)

    def _end(self, _module: torch.nn.Module, _arguments: object, outputs: object) -> None:
        if not torch.compiler.is_compiling():
            self._session.end_module(self._plain(outputs, None))


def records_modules(options: native.Options) -> bool:
    return options.handler == "record" and options.level in ("L0", "mix")


def save(session: native.Session, variable: object, name: str, save_backward: bool) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"save: expected a text as the name, after the variable, got {name!r}")
    if session.is_checking():
        session.save(str(plain(name)), plain(variable), bool(save_backward))
