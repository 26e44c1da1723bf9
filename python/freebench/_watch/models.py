"""Finds the models of a program that names none."""

import weakref

import torch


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
