"""Plans. docs/rescue.md describes the file."""

import fnmatch
import pathlib
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Any

import torch

from freebench._core.messages import warn
from freebench._core.options import Path
from freebench._core.scratch import scratch_folder
from freebench._engine import native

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
        return [path for path in paths if path == self.name or fnmatch.fnmatchcase(path, self.name)]


@dataclass(frozen=True)
class Plan:
    """The modules and source lines to keep wide, and the modules to lower."""

    modules: tuple[PlannedModule, ...] = ()
    lines: tuple[str, ...] = ()
    lowered: tuple[tuple[str, str], ...] = ()
    """Each has a module's name, in which `*` stands for any text, and a format."""

    def module_filter(self, module: torch.nn.Module, path: str) -> bool:
        """Whether it is a Linear that the plan lowers. torchao takes this as `module_filter_fn` or `filter_fn`."""
        formats = [to for name, to in self.lowered if PlannedModule(name)._paths_among([path]) == [path]]
        if not formats or not isinstance(module, torch.nn.Linear):
            return False
        if any("float8" in each or "fp8" in each for each in formats) and any(
            size % 16 for size in module.weight.shape
        ):
            warn(
                f"plan: {path or 'the model'} is left as it is, since a GPU's float8 products need sizes that are "
                f"multiples of 16, and it has {module.in_features} inputs and {module.out_features} outputs"
            )
            return False
        return True

    @staticmethod
    def load(file: Path) -> "Plan":
        return Plan._of(native.load_plan(file))

    @staticmethod
    def _of(plain: Any) -> "Plan":
        """The inverse of `dataclasses.astuple`, also after a trip through JSON."""
        modules, lines, lowered = plain
        wide = tuple(PlannedModule(name, dtype, tuple(returns)) for name, dtype, returns in modules)
        return Plan(wide, tuple(lines), tuple(map(tuple, lowered)))

    def save(self, file: Path) -> None:
        native.save_plan(astuple(self), file)

    def _publish(self, file: pathlib.Path) -> pathlib.Path:
        """Unlike `save`, it replaces no plan that was edited. Returns the file that it wrote."""
        with scratch_folder() as scratch:
            self.save(scratch / file.name)
            return native.write_own(file, (scratch / file.name).read_bytes())


def require_modules(plan: Plan, modules: Mapping[str, torch.nn.Module]) -> None:
    for planned in (*plan.modules, *(PlannedModule(name) for name, _ in plan.lowered)):
        if not planned._paths_among(modules):
            nearest = native.nearest(planned.name, [path for path in modules if path], 3)
            raise ValueError(
                f"plan: the model has no module {planned.name!r}; "
                + (f"the nearest are {', '.join(map(repr, nearest))}" if nearest else "it has no submodules")
            )
