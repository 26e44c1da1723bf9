"""Plans. docs/rescue.md describes the file."""

import fnmatch
import pathlib
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Any

import torch

from freebench._core.messages import warn
from freebench._core.models import weights_by_name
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
    lines: tuple[tuple[str, str], ...] = ()
    """If there are any, only these run wide. Each is a place, such as "model.py:42", and the source there."""
    stays_wide: bool = False
    """Whether its results are left in `dtype`, for the program to go on with."""

    def _paths_among(self, paths: Iterable[str]) -> list[str]:
        if self.name == WHOLE_MODEL:
            return [""]
        return [path for path in paths if path == self.name or fnmatch.fnmatchcase(path, self.name)]


@dataclass(frozen=True)
class PlannedUpdate:
    """Parameters whose optimizer step runs in float32. `*` in `name` stands for any text."""

    name: str
    by: str = "compensated"
    """What becomes of the bits that the weight cannot hold: "compensated" keeps them in bfloat16 for the next step,
    "wide" keeps them in float32, and "stochastic" rounds up or down at random."""
    state: tuple[str, ...] = ()
    """The optimizer's tensors that stay in float32, such as "exp_avg_sq"."""

    def _names_among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name == self.name or fnmatch.fnmatchcase(name, self.name)]


@dataclass(frozen=True)
class Plan:
    """The modules, source lines and updates to keep wide, and the modules to lower."""

    modules: tuple[PlannedModule, ...] = ()
    lines: tuple[str, ...] = ()
    lowered: tuple[tuple[str, str], ...] = ()
    """Each has a module's name, in which `*` stands for any text, and a format."""
    updates: tuple[PlannedUpdate, ...] = ()

    @property
    def _needs_apply(self) -> bool:
        """Whether it has something that fix mode cannot do, since that leaves every tensor its dtype."""
        return bool(self.updates) or any(each.stays_wide for each in self.modules)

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
        """Read a plan's YAML file."""
        return Plan._of(native.load_plan(file))

    @staticmethod
    def _of(plain: Any) -> "Plan":
        """The inverse of `dataclasses.astuple`, also after a trip through JSON."""
        modules, lines, lowered, updates = plain
        return Plan(
            tuple(
                PlannedModule(name, dtype, tuple(returns), tuple(map(tuple, own_lines)), stays_wide)
                for name, dtype, returns, own_lines, stays_wide in modules
            ),
            tuple(lines),
            tuple(map(tuple, lowered)),
            tuple(PlannedUpdate(name, by, tuple(state)) for name, by, state in updates),
        )

    def save(self, file: Path) -> None:
        """Write the plan as YAML."""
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
    weights = weights_by_name(modules) if plan.updates else {}
    for update in plan.updates:
        if not update._names_among(weights):
            nearest = native.nearest(update.name, list(weights), 3)
            raise ValueError(
                f"plan: the model has no parameter {update.name!r}; "
                + (f"the nearest are {', '.join(map(repr, nearest))}" if nearest else "it has no parameters")
            )
