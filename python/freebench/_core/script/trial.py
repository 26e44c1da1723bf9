"""Runs a script up to some point, for `rescue`, `advise` and `verify`, and leaves its files as they were.

`Script.run` is the parent's side, and `TrialProcess` that of each of the script's processes.
"""

import contextlib
import dataclasses
import json
import os
import pathlib
import pickle
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from freebench._core.messages import warn
from freebench._core.ranks import current_rank
from freebench._engine import native

from . import ScriptError, interpreter

_MOST_ERROR_BYTES = 20_000
_NO_GUARD = "this system cannot keep a script from changing files, which takes seccomp in Linux 5.9 or later"


def _caches() -> list[pathlib.Path]:
    """What is downloaded or compiled in one trial must be there for the next."""
    home, temporary = pathlib.Path.home(), pathlib.Path(tempfile.gettempdir())
    cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME", home / ".cache"))
    hugging_face = pathlib.Path(os.environ.get("HF_HOME", cache / "huggingface"))
    defaults = {
        "HF_HUB_CACHE": hugging_face / "hub",
        "HF_DATASETS_CACHE": hugging_face / "datasets",
        "HF_MODULES_CACHE": hugging_face / "modules",
        "HF_XET_CACHE": hugging_face / "xet",
        "TORCH_EXTENSIONS_DIR": cache / "torch_extensions",
        "TORCHINDUCTOR_CACHE_DIR": temporary / "torchinductor_*",
        "TRITON_CACHE_DIR": home / ".triton",
        "CUDA_CACHE_PATH": home / ".nv",
    }
    of_hub = pathlib.Path(os.environ.get("TORCH_HOME", cache / "torch"), "hub")
    return [of_hub, *(pathlib.Path(os.environ.get(name) or default) for name, default in defaults.items())]


def _kill_processes(token: str, group: int) -> None:
    """Those of one trial, but for the caller. All stop first, so that none can react to the end of another."""
    found = set()
    for entry in pathlib.Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(entry.name)) == group or token.encode() in (entry / "environ").read_bytes():
                found.add(int(entry.name))
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in found - {os.getpid()}:
            with contextlib.suppress(OSError):
                os.kill(process, number)


@contextlib.contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    def unwind(number: int, _frame: object) -> NoReturn:
        raise ScriptError(-number, "") from KeyboardInterrupt()

    with contextlib.ExitStack() as handlers:
        for number in (signal.SIGTERM, signal.SIGHUP) * (threading.current_thread() is threading.main_thread()):
            if signal.getsignal(number) == signal.SIG_DFL:
                handlers.callback(signal.signal, number, signal.signal(number, unwind))
        yield


@dataclasses.dataclass
class Script:
    program: Sequence[str]
    """The interpreter's arguments."""
    may_write: bool = False
    _has_run: bool = False

    @property
    def is_guarded(self) -> bool:
        return not self.may_write and native.FileGuard.is_available()

    def require_guard(self, last_step: int | None) -> None:
        """A script that is stopped within its first step has no weights of its own to save."""
        if self.may_write or native.FileGuard.is_available():
            return
        if last_step != 0:
            raise ValueError(
                f"step: {_NO_GUARD}, so its earlier steps could replace a checkpoint. "
                "Choose step 0, or send its output elsewhere and pass --allow-writes"
            )
        warn(f"{_NO_GUARD}. What the script writes before its first update stays written")

    def run(self, module: str, task: object, ours: Sequence[pathlib.Path], shows_output: bool = False) -> Any:
        """Returns what `module.Process` delivers. That may write in `ours`. Raises ScriptError or ValueError."""
        guard = native.FileGuard([*_caches(), *ours]) if self.is_guarded else None

        def prepare() -> None:
            interpreter.die_with_parent()
            if guard:
                guard.enter()

        with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as errors, _cleaning_up_on_signals():
            token = secrets.token_hex()
            settings = {"task": task, "token": token, "result": f"/proc/{os.getpid()}/fd/{result.fileno()}"}
            child = subprocess.Popen(
                interpreter.command(self.program),
                env={"PYTHONHASHSEED": "0"} | interpreter.environment(module, settings, is_trial=True),
                stdout=None if shows_output else subprocess.DEVNULL,
                stderr=None if shows_output else errors,
                start_new_session=True,  # Ctrl-C would unwind the script
                preexec_fn=prepare,
            )
            delivered, keeps_files = None, False
            try:
                status = child.wait()
                with contextlib.suppress(EOFError, RuntimeError, OSError, pickle.UnpicklingError):  # none, or cut off
                    delivered = torch.load(result, weights_only=True)
                has_failed = status != 0 and not (delivered and delivered["is_early"])
                keeps_files = has_failed and not self._has_run  # a plain run would have left them, its log too
            finally:
                _kill_processes(token, child.pid)
                child.wait()
                if guard:
                    guard.finish(keeps_files)
            if has_failed:
                errors.seek(max(0, errors.seek(0, os.SEEK_END) - _MOST_ERROR_BYTES))
                raise ScriptError(status, errors.read().decode(errors="replace"))
        self._has_run = True
        if delivered is None:
            raise ValueError("script: it ended without having imported torch in this environment, or by os._exit")
        if "error" in delivered:
            raise ValueError(delivered["error"])
        return delivered["value"]


class TrialProcess:
    """Made within each process of the script, once that has imported torch."""

    def __init__(self, settings: str, main: int) -> None:
        self._settings, self._main = json.loads(settings), main
        self.task = self._settings["task"]
        torch.manual_seed(0)

    def conclude(self) -> object:
        """Returns plain values and tensors."""
        raise NotImplementedError

    def has_trained(self) -> bool:
        raise NotImplementedError

    def _deliver(self, conclude: Callable[[], object], is_early: bool) -> None:
        try:
            delivered = {"value": conclude()}
        except Exception as error:
            delivered = {"error": str(error) if isinstance(error, ValueError | OSError) else repr(error)}
        with open(self._settings["result"], "wb") as stream:
            torch.save(delivered | {"is_early": is_early}, stream)

    def stop(self, error: Exception | None = None) -> NoReturn:
        """Ends the script where it is: none of its `finally` blocks, exit handlers or destructors runs."""

        def conclude() -> object:
            if error is not None:
                raise error
            return self.conclude()

        if error is None and os.getpid() != self._main and current_rank():
            threading.Event().wait()  # the first rank speaks for all, and then ends them
        try:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            self._deliver(conclude, is_early=True)
        finally:
            _kill_processes(self._settings["token"], self._main)
            os._exit(1)

    def end(self) -> None:
        """The script has come to its own end."""
        is_main = os.getpid() == self._main
        if self.has_trained():
            has_result = is_main or not current_rank()
        else:
            has_result = is_main and not os.path.getsize(self._settings["result"])
        if has_result and not hasattr(sys, "last_value"):
            self._deliver(self.conclude, is_early=False)
