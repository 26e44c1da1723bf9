"""Finds the models of a program that names none."""

import torch


class ModelFinder:
    """Until it is stopped: a module that is called, has trainable parameters, and lies within no known one."""

    def __init__(self) -> None:
        self.models: list[torch.nn.Module] = []
        self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._consider)

    def _consider(self, module: torch.nn.Module, _arguments: object) -> None:
        is_known = any(module is each for model in self.models for each in model.modules())
        if not is_known and any(parameter.requires_grad for parameter in module.parameters()):
            self.models.append(module)

    def stop(self) -> None:
        self._hook.remove()
