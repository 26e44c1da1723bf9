"""`watch`, and the run that it returns."""

import html
import json
import pathlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from . import _page
from ._engine import native
from ._front import Front, Models, by_path, say
from ._monitor import GradientMonitor
from ._msprobe_front import MsprobeFront
from ._options import Path, load, updated
from ._plan import Plan, named_modules, require_modules
from ._results import Coverage, Finding, read_finding
from ._terminal import next_steps


class Run:
    """One watch over a program. Its results can be read at any time after it was entered."""

    def __init__(self, options: native.Options, front: Front, is_users: bool = True) -> None:
        """A run that is not the user's, but a trial of a rescue, ends no steps and writes no page."""
        self._is_users = is_users
        self._out = pathlib.Path(options.out).absolute()
        self._program: Sequence[str] = ()
        self._options = options
        self._front = front
        self._entered: native.Session | None = None
        self._hook: RemovableHandle | None = None

    def __enter__(self) -> "Run":
        if self._entered is not None:
            raise RuntimeError("a run can be entered once; call freebench.watch again for another")
        session = self._entered = native.Session(self._options, self._front)

        self._front.models.clear()  # named by now; a run that is kept must not keep the model alive
        if self._is_users:
            self._hook = register_optimizer_step_post_hook(lambda *_: session.optimizer_stepped())
        return self

    def __exit__(self, *_: object) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._session.finish()
        if self._is_users:
            self._write_page()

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

    def _repr_html_(self) -> str:
        """The page, within a notebook."""
        page = html.escape(_page.render(self._report()))
        return f'<iframe sandbox="allow-scripts" style="width:100%;height:640px;border:0" srcdoc="{page}"></iframe>'

    def _write_page(self) -> None:
        report, out = self._report(), pathlib.Path(self._options.out)
        folder = f"rank{report['rank']}" if self._front.was_in_job else ""
        try:
            _page.write(report, self._out / folder)
        except OSError as error:
            self._front.warn(f"out: cannot write report.html ({error.strerror})")
            return
        if not self._options.quiet:
            say(next_steps(self.findings, out / folder / "report.html", out, self._program))

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._session.pause()
        try:
            yield
        finally:
            self._session.resume()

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
