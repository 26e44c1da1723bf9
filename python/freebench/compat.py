"""msprobe's interface on freebench's engine. Change the import, and keep config.json, filters and scripts.

docs/msprobe.md lists every difference.
"""

import atexit
import os
import pathlib
import random
from collections.abc import Sequence
from contextlib import ExitStack
from typing import ClassVar

import numpy
import torch

from ._capture.module_hooks import ModuleHooks
from ._capture.monitor import GradientMonitor
from ._capture.msprobe.host import MsprobeHost
from ._capture.run import Run
from ._capture.scope import let_higher_order_operators_pass
from ._core.messages import print_text
from ._core.models import Models
from ._core.options import Path, updated
from ._engine import native
from ._tools.similarities import compare_gradients, plot

__all__ = ["GradComparator", "PrecisionDebugger", "module_dump", "module_dump_end", "seed_all"]


class PrecisionDebugger:
    """Runs the task that the config names. Arguments override the config.

    As in msprobe, the methods act on the newest debugger and may be called on the class.
    """

    _newest: ClassVar["PrecisionDebugger | None"] = None

    def __init__(
        self,
        config_path: Path | None = None,
        task: str | None = None,
        dump_path: Path | None = None,
        level: str | None = None,
        model: Models = None,
        step: Sequence[int | str] | None = None,
    ) -> None:
        overrides = {name: value for name, value in {"out": dump_path, "steps": step}.items() if value is not None}
        options = native.load_msprobe_config(config_path, task)
        if level is not None and isinstance(options, native.Options) and options.handler == "record":
            overrides["level"] = level
        self._options = updated(options, overrides)
        config = config_path and pathlib.Path(config_path).read_bytes()
        self._arguments = (type(self), os.getcwd(), config, task, overrides)
        self._model = model
        self._step = 0
        self._run: Run | None = None
        self._monitor: GradientMonitor | None = None
        self._running: ExitStack | None = None  # what `stop` undoes
        self._one_module = ExitStack()
        previous = PrecisionDebugger._newest
        if previous is not None and previous._arguments == self._arguments:
            return  # programs that make their debugger within the loop count on there being only one
        if previous is not None:
            previous._finish()
        PrecisionDebugger._newest = self

    @classmethod
    def _current(cls) -> "PrecisionDebugger":
        if cls._newest is None:
            raise RuntimeError("there is no debugger yet; call PrecisionDebugger(config_path=...) first")
        return cls._newest

    @classmethod
    def start(cls, model: Models = None) -> None:
        """Check the calls from here to `stop`."""
        self = cls._current()
        if self._running or not isinstance(self._options, native.Options):
            return
        run = self._run_for(self._options, model)
        self._running = ExitStack()
        self._running.callback(run._session.pause)
        self._running.enter_context(run._capturing())
        run._session.resume()

    @classmethod
    def stop(cls) -> None:
        cls._current()._stop()

    @classmethod
    def save(cls, variable: object, name: str, save_backward: bool = True) -> None:
        """For statistics and tensor: put a tensor, or a nest of them, into debug.json, and later its gradient too."""
        self = cls._current()
        if isinstance(self._options, native.Options) and self._options.handler == "record":
            self._run_for(self._options, None).save(variable, name, save_backward)

    @classmethod
    def step(cls) -> None:
        """End the step. The gradient monitor counts the optimizer's steps instead."""
        self = cls._current()
        self._step += 1
        if self._run:
            self._run.step()

    @classmethod
    def set_init_step(cls, step: int) -> None:
        """Give the current step this number."""
        if not isinstance(step, int) or step < 0:
            raise ValueError(f"set_init_step: expected a whole number from 0 up, got {step!r}")
        self = cls._current()
        self._step = step
        if self._run:
            self._run._session.set_step(step)
        if self._monitor:
            self._monitor.step = step

    @classmethod
    def monitor(cls, model: Models) -> None:
        """For grad_probe: record the model's gradients before each optimizer step from now on."""
        self = cls._current()
        if isinstance(self._options, native.MonitorOptions) and self._monitor is None:
            self._monitor = GradientMonitor._with(model, self._options).__enter__()
            self._monitor.step = self._step

    def _run_for(self, options: native.Options, model: Models) -> Run:
        if self._run is None:
            run = self._new_run(options, self._model if model is None else model)
            run._open().pause()
            run._session.set_step(self._step)
            self._run = run
        return self._run

    def _new_run(self, options: native.Options, model: Models) -> Run:
        return Run(options, MsprobeHost(model, options), is_users=False)

    def _stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running.close()

    def _finish(self) -> None:
        self._one_module.close()
        self._stop()
        if self._run:
            self._run.__exit__()
        if self._monitor:
            self._monitor.__exit__()


@atexit.register
def _finish() -> None:
    """msprobe's interface has no end, so the report is completed when the program exits."""
    debugger, PrecisionDebugger._newest = PrecisionDebugger._newest, None
    if debugger is not None:
        debugger._finish()


def module_dump(module: torch.nn.Module, dump_name: str) -> None:
    """Until `module_dump_end`, record this module's calls as wholes, under this name and at any level."""
    if not isinstance(module, torch.nn.Module) or not isinstance(dump_name, str) or not dump_name:
        raise ValueError(f"module_dump: expected a module and a name, got {type(module).__name__} and {dump_name!r}")
    debugger = PrecisionDebugger._current()
    module_dump_end()
    if isinstance(debugger._options, native.Options):
        session = debugger._run_for(debugger._options, None)._session
        debugger._one_module = ModuleHooks(session).on(module, dump_name)


def module_dump_end() -> None:
    PrecisionDebugger._current()._one_module.close()


class GradComparator:
    @staticmethod
    def compare_distributed(path1: Path, path2: Path, output_dir: Path) -> None:
        """Compare two grad_probe dumps rank by rank, with a table, and a plot for each parameter."""
        for rank, similarities in compare_gradients(path1, path2, output_dir).items():
            for parameter in similarities.parameters:
                plot(similarities, parameter, pathlib.Path(output_dir, f"rank{rank}"))
            suspect = similarities.first_suspect_step
            print_text(
                f"freebench: rank {rank}: {'no step is suspect' if suspect is None else f'step {suspect} is suspect'}\n"
            )


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False) -> None:
    """Seed Python, NumPy and torch. `mode` asks for deterministic algorithms; `rm_dropout` turns dropout off."""
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise ValueError(f"seed: expected a whole number from 0 to 2**32 - 1, got {seed!r}")
    os.environ["PYTHONHASHSEED"] = str(seed)
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    if mode:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(mode)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    if rm_dropout:
        let_higher_order_operators_pass()
        native.remove_dropout()
