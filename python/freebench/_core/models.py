"""Names the modules of a program's models, and finds the models of one that names none."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from .patches import patched

Models = torch.nn.Module | Sequence[torch.nn.Module] | Mapping[str, torch.nn.Module] | None


def by_path(model: Models) -> dict[str, torch.nn.Module]:
    models: dict[str, object]
    if model is None:
        models = {}
    elif isinstance(model, Mapping):
        models = {str(path): each for path, each in model.items()}
    elif isinstance(model, list | tuple):
        models = {str(index): each for index, each in enumerate(model)}
    else:
        models = {"": model}
    modules = {}
    for path, each in models.items():
        if not isinstance(each, torch.nn.Module):
            raise ValueError(f"model: expected a torch.nn.Module, or a list or dict of them, got {type(each).__name__}")
        modules[path] = each
    return modules


def named_modules(models: Iterable[tuple[str, torch.nn.Module]]) -> dict[str, torch.nn.Module]:
    """Every module of the models by path, as the engine names them. A compiled model counts as the one within."""
    modules: dict[str, torch.nn.Module] = {}
    for prefix, model in models:
        for path, module in getattr(model, "_orig_mod", model).named_modules(prefix=prefix):
            modules.setdefault(path, module)
    return modules


def weights_by_name(modules: Mapping[str, torch.nn.Module]) -> dict[str, torch.nn.Parameter]:
    return {name: each for path, module in modules.items() for name, each in module.named_parameters(path, False)}


class ModelFinder:
    """Until it is stopped: a module that is called, has trainable parameters, and lies within no known one."""

    def __init__(self) -> None:
        self.models: list[torch.nn.Module] = []
        self._known: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._consider)

    def _consider(self, module: torch.nn.Module, _arguments: object) -> None:
        if module not in self._known:  # or it has been added to a model since
            self._known.update(each for model in self.models for each in model.modules())
        if module not in self._known and any(parameter.requires_grad for parameter in module.parameters()):
            self.models.append(module)
        self._known.add(module)

    def stop(self) -> None:
        self._hook.remove()


def before_next_model(then: Callable[[torch.nn.Module, Any], Any]) -> Callable[[], None]:
    """Calls `then` before the next call of a module that has parameters, with that module and its (args, kwargs). It
    returns those that the call is to have. A hook would come too late to replace the module's forward.

    Returns a function that calls it off."""
    waiting = ExitStack()

    def call(original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if next(module.parameters(), None) is not None and torch.utils.data.get_worker_info() is None:
            waiting.close()
            args, kwargs = then(module, (args, kwargs))
        return original(module, *args, **kwargs)

    waiting.enter_context(patched(torch.nn.Module, "__call__", call))
    return waiting.close
