"""`watch`, and the run that it returns."""

import html
import json
import os
import pathlib
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from freebench._core import _torch
from freebench._core.models import Models, by_path, named_modules
from freebench._core.options import AnyOptions, Path, load, updated
from freebench._core.patches import patched
from freebench._core.plans.casts import applied_under_fix
from freebench._core.plans.plan import Plan, require_modules
from freebench._core.progress import StepProgress
from freebench._core.ranks import current_rank
from freebench._core.report import page
from freebench._core.report.results import (
    Accuracy,
    Coverage,
    Finding,
    Harm,
    MemoryUse,
    read_accuracy,
    read_finding,
    read_harm,
)
from freebench._core.report.terminal import next_steps
from freebench._core.scalars import TensorBoard
from freebench._engine import native

from .hooks import opaque_code_watched
from .host import Host
from .module_hooks import ModuleHooks, records_modules, save
from .monitor import GradientMonitor
from .msprobe.host import MsprobeHost
from .processes import before_exec
from .scope import threads_watched
from .steps import on_step_end, on_update
from .tracing.tracer import Tracer

if TYPE_CHECKING:
    from .fuzzing.in_training import InTraining
    from .fuzzing.result import Fuzzing


def _read_when_saved(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch.save, pickle and DLPack take a tensor's memory without any operator. This tells the engine of it."""
    if type(tensor) is torch.Tensor and tensor.is_floating_point() and not torch.compiler.is_compiling():
        no_functions, no_modes = map(_torch.find, ("DisableTorchFunction", "_disable_current_modes"))
        if no_functions and no_modes:
            with no_functions(), no_modes():
                tensor.resolve_conj()
    return original(tensor, *args, **kwargs)


class Run:
    """One watch over a program. Its results can be read at any time after it was entered."""

    def __init__(self, options: native.Options, host: Host, is_users: bool = True) -> None:
        """A run that is not the user's, but a trial's or a PrecisionDebugger's, ends no steps and writes no page."""
        self._is_users = self._writes_page = is_users
        self._program: Sequence[str] = ()
        self._options = options
        self._host = host
        self._entered: native.Session | None = None
        self._leaving = ExitStack()
        self._process = os.getpid()
        self._step_hooks = ExitStack()
        self._trials: InTraining | None = None

    def __enter__(self) -> "Run":
        if self._options.fuzz and self._options.budget and self._entered is None:  # the trials get the other half
            updated(self._options, {"budget": self._options.budget / 2})
        models = dict(self._host.models)
        session = self._open()
        if self._options.plan:
            self._leaving.enter_context(applied_under_fix(Plan.load(self._options.plan), models))
        self._leaving.enter_context(before_exec(self.__exit__))
        if progress := self._host.progress:
            self._leaving.callback(progress.clear)
            self._leaving.enter_context(on_step_end(progress.end_step))
        self._leaving.enter_context(self._capturing())
        if self._is_users:
            self._step_hooks = self._leaving.enter_context(on_step_end(session.optimizer_stepped))
            self._leaving.enter_context(on_update(session.update_begins))
        if self._options.fuzz and self._is_users:
            self._begin_trials()
        if self._options.leaves_steps_out and self._host.may_unhook():
            self._until_compile = self._leaving.enter_context(ExitStack())
            self._until_compile.enter_context(patched(torch, "compile", self._before_compile))
        return self

    def _begin_trials(self) -> None:
        from .fuzzing.in_training import SHARE_WITHOUT_BUDGET, InTraining  # each trial is a Run

        share = self._options.budget or SHARE_WITHOUT_BUDGET
        self._trials = InTraining(self._session.out(), share, self._session.is_checking, self._paused)
        self._leaving.enter_context(on_step_end(self._trials.end_step))
        self._leaving.callback(self._trials.close)

    def _open(self) -> native.Session:
        """Begins the session, which `__exit__` ends."""
        if self._entered is not None:
            raise RuntimeError("a run can be entered once; call freebench.watch again for another")
        self._out = pathlib.Path(self._options.out).absolute()
        options = self._options
        if self._is_users and not (options.quiet or options.catches_nan or current_rank()) and StepProgress.is_wanted():
            self._host.progress = StepProgress()
        with ExitStack() as opened:
            if self._options.tensorboard:
                self._host.board = TensorBoard(self._options.tensorboard, current_rank())
                opened.callback(self._host.board.close)
            session = self._entered = native.Session(self._options, self._host)
            self._leaving = opened.pop_all()

        if options.trace and self._is_users:
            tracer = Tracer(session, self._host.models)
            native.trace_with(session, tracer)
            self._leaving.callback(tracer.close)
            self._leaving.enter_context(tracer.hooks())
        self._host.models.clear()  # named by now; a run that is kept must not keep the model alive
        self._host.missing_names()
        self._leaving.callback(session.finish)
        return session

    def _capturing(self) -> ExitStack:
        """Until the result is closed, the session also sees what the dispatcher does not show."""
        hooks = ExitStack()
        hooks.enter_context(threads_watched())
        for name in ("__reduce_ex__", "__dlpack__"):
            hooks.enter_context(patched(torch.Tensor, name, _read_when_saved))
        hooks.enter_context(opaque_code_watched(keeps_inputs=self._options.catches_nan))
        if records_modules(self._options):
            hooks.enter_context(ModuleHooks(self._session).on_every_module())
        if self._options.eager:
            hooks.enter_context(torch.compiler.set_stance("force_eager"))
        return hooks

    def _before_compile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The program compiles its first function, maybe in a step that is left out: the hook stays on from here."""
        self._until_compile.close()
        self._host.will_compile = True
        self._session.resume()
        return original(*args, **kwargs)

    def __exit__(self, *_: object) -> None:
        self._leaving.close()
        if self._writes_page and os.getpid() == self._process:  # a forked child may leave the block too
            self._write_page()

    def step(self) -> None:
        """End the current step. In a program that never calls this, the optimizers' steps end them."""
        self._session.step()
        if self._trials:
            self._trials.end_step()
        if self._host.progress:
            self._host.progress.end_step()

    def save(self, variable: object, name: str, save_backward: bool = True) -> None:
        """Under handler "record": put a tensor, or a nest of them, into debug.json, and later its gradient too."""
        if self._options.handler != "record":
            raise ValueError(f"save: it is for handler 'record', and the handler is {self._options.handler!r}")
        save(self._session, variable, name, save_backward)

    @property
    def accuracy(self) -> list[Accuracy]:
        """How wrong each step is that the shadow has checked and that has ended."""
        return [read_accuracy(record) for record in self._report()["accuracy"]]

    @property
    def findings(self) -> list[Finding]:
        """One for each cause, worst first. The shadow adds a step's findings when that step ends."""
        return [read_finding(record) for record in self._report()["findings"]]

    @property
    def notes(self) -> list[Finding]:
        """Large errors that are no fault, or that you have accepted; the `advice` of each says why."""
        return [read_finding(record) for record in self._report()["notes"]]

    @property
    def coverage(self) -> Coverage:
        """What was checked, and what was not."""
        return Coverage(**self._report()["coverage"])

    @property
    def harm(self) -> Harm:
        """Whether the errors will cost the training anything. It takes 8 checked steps."""
        return read_harm(self._report()["harm"])

    @property
    def fuzzing(self) -> "Fuzzing | None":
        """What the option `fuzz` has found so far."""
        return self._trials.result if self._trials else None

    @property
    def memory(self) -> MemoryUse:
        """The most memory that checking has taken."""
        return MemoryUse(**self._report()["memory"])

    def summary(self) -> str:
        """The text that is printed when the run ends."""
        return self._session.summary()

    def __str__(self) -> str:
        return repr(self) if self._entered is None else self.summary().rstrip()

    def __repr__(self) -> str:
        if self._entered is None:
            return "<freebench.Run: not begun; use it in a `with` statement>"
        lines = (each for each in self.summary().splitlines() if each.startswith("freebench: "))
        return f"<freebench.Run: {'; '.join(each.removeprefix('freebench: ') for each in lines)}>"

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str | None:
        """The page, within a notebook."""
        if self._entered is None:
            return None
        source = html.escape(page.render(self._report()))
        return f'<iframe sandbox="allow-scripts" style="width:100%;height:640px;border:0" srcdoc="{source}"></iframe>'

    def _write_page(self) -> pathlib.Path | None:
        report, root = self._report(), self._session.out()
        out = self._options.out / root.relative_to(self._out)
        folder = f"rank{report['rank']}" if self._host.was_in_job else ""
        try:
            page_name = page.write(report, root / folder).name
        except OSError as error:
            if not any(warning.startswith("out: ") for warning in report["warnings"]):
                self._host.warn(f"out: cannot write report.html ({error.strerror})")
            return None
        if not self._options.quiet:
            self._host.print(next_steps(self.findings, out / folder / page_name, out, self._program))
            self._host.print(self.fuzzing.summary() if self.fuzzing else "")
            if report["handler"] == "record" and report["coverage"]["checked"]:
                self._host.print(
                    f"  find where another run parts from it: freebench compare OTHER {shlex.quote(str(out))}\n"
                )
        return out / folder / page_name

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


def observer(model: Models, options: AnyOptions, config: Path | None) -> Run | GradientMonitor:
    """What the options ask for. If `config` is msprobe's, calls get msprobe's names."""
    if isinstance(options, native.MonitorOptions):
        return GradientMonitor._with(model, options)
    if options.plan and model is not None:
        require_modules(Plan.load(options.plan), named_modules(by_path(model).items()))
    is_msprobes = config is not None and native.is_msprobe_config(config)
    return Run(options, MsprobeHost(model, options) if is_msprobes else Host(model))


def watch(model: Models = None, *, config: Path | None = None, **options: object) -> Run:
    """Watch the PyTorch operators within a `with` block.

    `model` names the modules in findings; without it, they are named from the outermost module that is called.
    `config` is a YAML or JSON file of options, which keywords override. docs/options.md and `freebench run --help`
    list the options. A bad one raises ValueError.
    """
    run = observer(model, updated(load(config), options), config)
    if not isinstance(run, Run):
        raise ValueError(f"config: {config} has the task grad_probe; use freebench.compat or `freebench run` for it")
    return run
