"""freebench for MindSpore in PyNative mode: msprobe's interface, and `watch`. See docs/mindspore.md."""

from contextlib import ExitStack
from typing import Any

import mindspore
from mindspore import mint, nn, ops

from . import compat
from ._engine import native
from ._gradients.monitor import GradientMonitor
from ._mindspore.host import CellHost, MsprobeCellHost, cells_by_path, job_rank, require_pynative
from ._mindspore.mirrors import copy_of, forget_all, tensors_in
from ._mindspore.recording import Recorder
from ._mindspore.watching import Watching
from ._opaque.code import counting_failure
from ._watch.options import Path, load, updated
from ._watch.run import Run

__all__ = ["MsprobeInitStep", "MsprobeStep", "PrecisionDebugger", "seed_all", "watch"]


class _CellRun(Run):
    def __init__(self, options: native.Options, model: Any) -> None:
        self._cells, self._cell_host = cells_by_path(model), CellHost(None)
        self._has_own_steps = False
        super().__init__(options, self._cell_host)

    def __enter__(self) -> Run:
        require_pynative()
        super().__enter__()
        self._watching = Watching(self._session, self._cell_host, self._options, self._cells)
        self._watching.after_update = self._after_update
        self._leaving.enter_context(self._watching)
        return self

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        forget_all()

    def _after_update(self) -> None:
        if not self._has_own_steps:
            self._watching.end_step()
            self._session.optimizer_stepped()

    def step(self) -> None:
        self._has_own_steps = True
        self._watching.end_step()
        super().step()

    def save(self, variable: object, name: str, save_backward: bool = True) -> None:
        handler = self._watching.handler
        save = handler.save if isinstance(handler, Recorder) else super().save
        save(variable, name, save_backward)


def watch(model: Any = None, *, config: Path | None = None, **options: object) -> Run:
    """As `freebench.watch`, for a Cell."""
    chosen = updated(load(config), options)
    if not isinstance(chosen, native.Options):
        raise ValueError(f"config: {config} has the task grad_probe; use PrecisionDebugger for it")
    if chosen.catches_nan:
        raise ValueError(
            "catch_nan: it needs torch's dispatcher; for MindSpore choose `steps`, or the task overflow_check"
        )
    if options.get("twin_dtype") == "float64":  # see Note [No kernel may fail]
        raise ValueError("twin_dtype: many of MindSpore's kernels lack 'float64', and fail the run; use float32")
    if chosen.perturb == "shadow" and chosen.handler != "record":
        updated(chosen, {"twin_dtype": "float32"})
    return _CellRun(chosen, model)


class PrecisionDebugger(compat.PrecisionDebugger):
    """msprobe's, for MindSpore. The methods act on the newest debugger and may be called on the class."""

    _watching: Watching | None = None

    @classmethod
    def start(cls, model: Any = None, token_range: None = None) -> None:
        if token_range is not None:
            raise ValueError(f"token_range: freebench does not count tokens, got {token_range!r}; end each with step()")
        super().start(model)

    @classmethod
    def monitor(cls, opt: Any) -> None:
        """For grad_probe: record the gradients that this optimizer is called with, from now on."""
        self = cls._current()
        if not isinstance(self._options, native.MonitorOptions) or self._monitor is not None:
            return
        if not isinstance(opt, nn.Optimizer):
            raise ValueError(f"monitor: expected a mindspore.nn.Optimizer, got {type(opt).__name__}")
        require_pynative()
        monitor = self._monitor = GradientMonitor._with(None, self._options)
        monitor.step = self._step

        def record(_optimizer: object, arguments: object) -> None:
            with counting_failure("steps' gradients"):
                names = [each.name for each in opt.parameters]
                monitor._record_these(dict(zip(names, map(copy_of, tensors_in(arguments)), strict=False)), job_rank())

        monitor._hooks.append(opt.register_forward_pre_hook(record))

    def _new_session(self, options: native.Options, model: Any) -> native.Session:
        require_pynative()
        host = MsprobeCellHost(None, options)
        session = native.Session(options, host)
        self._watching = Watching(session, host, options, cells_by_path(model))
        return session

    def _hook(self, session: native.Session, options: native.Options, running: ExitStack) -> None:
        assert self._watching is not None
        running.enter_context(self._watching)

    def _save(self, session: native.Session, variable: object, name: str, save_backward: bool) -> None:
        assert self._watching is not None
        assert isinstance(self._watching.handler, Recorder)
        self._watching.handler.save(variable, name, save_backward)

    def _end_step(self, session: native.Session) -> None:
        assert self._watching is not None
        self._watching.end_step()
        session.step()


class MsprobeStep(mindspore.train.Callback):  # type: ignore[misc]
    """Starts the debugger before each step of `Model.train`, and stops it and ends the step after it."""

    def __init__(self, debugger: PrecisionDebugger) -> None:
        super().__init__()
        self.debugger = debugger

    def on_train_step_begin(self, run_context: Any) -> None:
        self.debugger.start()

    def on_train_step_end(self, run_context: Any) -> None:
        self.debugger.stop()
        self.debugger.step()


class MsprobeInitStep(mindspore.train.Callback):  # type: ignore[misc]
    """Numbers the steps on from where a resumed training stands."""

    def on_train_begin(self, run_context: Any) -> None:
        PrecisionDebugger.set_init_step(run_context.original_args().cur_step_num)


def _kept(x: Any = None, *_: Any, **keywords: Any) -> Any:
    return keywords["input"] if x is None else x


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False) -> None:
    """Seed Python, NumPy and MindSpore. `mode` asks for deterministic kernels; `rm_dropout` turns dropout off."""
    compat.seed_all(seed, mode)
    mindspore.set_seed(seed)
    mindspore.manual_seed(seed)
    if mode:
        mindspore.set_deterministic(True)
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d") * rm_dropout:
        for owner in (ops, mint.nn.functional):
            if hasattr(owner, name):
                setattr(owner, name, _kept)
    for name in ("Dropout", "Dropout1d", "Dropout2d", "Dropout3d") * rm_dropout:
        for owner in (nn, mint.nn):
            if hasattr(owner, name):
                getattr(owner, name).construct = staticmethod(_kept)
