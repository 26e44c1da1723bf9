"""`watch`, and the run that it returns."""

import json
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from ._engine import native
from ._front import Front, Models, by_path
from ._monitor import GradientMonitor
from ._msprobe_front import MsprobeFront
from ._options import Path, load, updated
from ._plan import Plan, named_modules, require_modules
from ._results import Coverage, Finding, read_finding


class Run:
    """One watch over a program. Its results can be read at any time after it was entered."""

    def __init__(self, options: native.Options, front: Front, ends_steps: bool = True) -> None:
        self._ends_steps = ends_steps
        self._options = options
        self._front = front
        self._entered: native.Session | None = None
        self._hook: RemovableHandle | None = None

    def __enter__(self) -> "Run":
        if self._entered is not None:
            raise RuntimeError("a run can be entered once; call freebench.watch again for another")
        session = self._entered = native.Session(self._options, self._front)
        self._front.models.clear()  # named by now; a run that is kept must not keep the model alive
        if self._ends_steps:
            self._hook = register_optimizer_step_post_hook(lambda *_: session.optimizer_stepped())
        return self

    def __exit__(self, *_: object) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._session.finish()

    def step(self) -> None:
        """End the current step. In a program that never calls this, each optimizer step ends one."""
        self._session.step()

    @property
    def findings(self) -> list[Finding]:
        """One per site, worst first. The shadow adds a step's findings when that step ends."""
        return [read_finding(record) for record in self._report()["findings"]]

    @property
    def notes(self) -> list[Finding]:
        """Errors that are no alarm; the `advice` of each says why."""
        return [read_finding(record) for record in self._report()["notes"]]

    @property
    def coverage(self) -> Coverage:
        return Coverage(**self._report()["coverage"])

    def summary(self) -> str:
        """The text that is printed when the run ends."""
        return self._session.summary()

    @property
    def _session(self) -> native.Session:
        if self._entered is None:
            raise RuntimeError("this run has not begun; use `with freebench.watch(...) as run:`")
        return self._entered

    def _report(self) -> Any:
        return json.loads(self._session.report())


def observer(model: Models, config: Path | None, settings: dict[str, object]) -> Run | GradientMonitor:
    """What a file of options asks for, be it freebench's or msprobe's."""
    options = updated(load(config), settings)
    if isinstance(options, native.MonitorOptions):
        return GradientMonitor._with(model, options)
    if options.plan and model is not None:
        require_modules(Plan.load(options.plan), named_modules(by_path(model).items()))
    is_msprobes = config is not None and native.is_msprobe_config(config)
    return Run(options, MsprobeFront(model, options) if is_msprobes else Front(model))


def watch(model: Models = None, *, config: Path | None = None, **options: object) -> Run:
    """Watch the PyTorch operators within a `with` block.

    `model` names the modules in findings; without it, they are named from the outermost module that is called.
    `config` is a YAML or JSON file of options, which keywords override. docs/options.md and `freebench run --help`
    list the options. A bad one raises ValueError.
    """
    run = observer(model, config, options)
    if not isinstance(run, Run):
        raise ValueError(f"config: {config} has the task grad_probe; use freebench.compat or `freebench run` for it")
    return run
