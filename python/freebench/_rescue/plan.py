"""Rescue plans. docs/rescue.md describes the file."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from .._engine import native
from .._watch.options import Path

WHOLE_MODEL = "*"


@dataclass(frozen=True)
class PlannedModule:
    """`*` in `name` stands for any text. `dtype` is the one in which `apply` runs the module, and `returns`
    those of its floating results."""

    name: str
    dtype: str = "float32"
    returns: tuple[str, ...] = ()

    def _paths_among(self, paths: Iterable[str]) -> list[str]:
        if self.name == WHOLE_MODEL:
            return [""]
        pattern = re.compile(".*".join(map(re.escape, self.name.split("*"))))
        return [path for path in paths if pattern.fullmatch(path)]


@dataclass(frozen=True)
class Plan:
    """The modules and source lines to keep wide."""

    modules: tuple[PlannedModule, ...] = ()
    lines: tuple[str, ...] = ()

    @staticmethod
    def load(file: Path) -> "Plan":
        modules, lines = native.load_plan(file)
        return Plan(tuple(PlannedModule(name, dtype, tuple(returns)) for name, dtype, returns in modules), tuple(lines))

    def save(self, file: Path) -> None:
        native.save_plan(
            ([(each.name, each.dtype, list(each.returns)) for each in self.modules], list(self.lines)), file
        )


def named_modules(models: Iterable[tuple[str, torch.nn.Module]]) -> dict[str, torch.nn.Module]:
    """Every module of the models by path, as the engine names them. A compiled model counts as the one within."""
    modules: dict[str, torch.nn.Module] = {}
    for prefix, model in models:
        for path, module in getattr(model, "_orig_mod", model).named_modules(prefix=prefix):
            modules.setdefault(path, module)
    return modules


def require_modules(plan: Plan, modules: Mapping[str, torch.nn.Module]) -> None:
    for planned in plan.modules:
        if not planned._paths_among(modules):
            nearest = difflib.get_close_matches(planned.name, [path for path in modules if path], cutoff=0)
            raise ValueError(
                f"plan: the model has no module {planned.name!r}; "
                + (f"the nearest are {', '.join(map(repr, nearest))}" if nearest else "it has no submodules")
            )
