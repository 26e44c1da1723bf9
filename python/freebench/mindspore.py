"""freebench for MindSpore in PyNative mode: msprobe's interface, and `watch`. See docs/mindspore.md."""

from contextlib import ExitStack
from typing import Any

import mindspore
from mindspore import mint, nn, ops

from . import compat
from ._capture.mindspore.host import CellHost, MsprobeCellHost, cells_by_path, job_rank, require_pynative
from ._capture.mindspore.mirrors import copy_of, forget_all, tensors_in
from ._capture.mindspore.recording import Recorder
from ._capture.mindspore.watching import Watching
from ._capture.monitor import GradientMonitor
from ._capture.run import Run
from ._core.failures import counting_failure
from ._core.options import Path, load, updated
from ._engine import native

__all__ = ["MsprobeInitStep", "MsprobeStep", "PrecisionDebugger", "seed_all", "watch"]


class _CellRun(Run):
    def __init__(self, options: native.Options, model: Any, host: CellHost, is_users: bool = True) -> None:
        self._cells, self._cell_host = cells_by_path(model), host
        self._has_own_steps = not is_users
        super().__init__(options, host, is_users)

    def _open(self) -> native.Session:
        require_pynative()
        session = super()._open()
        self._watching = Watching(session, self._cell_host, self._options, self._cells)
        self._watching.after_update = self._after_update
        return session

    def _capturing(self) -> ExitStack:
        hooks = super()._capturing()
        hooks.enter_context(self._watching)
        return hooks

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
    return _CellRun(chosen, model, CellHost(None))


class PrecisionDebugger(compat.PrecisionDebugger):
    """msprobe's, for MindSpore. The methods act on the newest debugger and may be called on the class."""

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

    def _new_run(self, options: native.Options, model: Any) -> Run:
        return _CellRun(options, model, MsprobeCellHost(None, options), is_users=False)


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
