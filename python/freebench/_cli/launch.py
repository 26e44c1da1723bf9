"""`freebench run`: starts the program in an interpreter of its own, as `python` would."""

import dataclasses
import fcntl
import itertools
import os
import pathlib
import signal
import sys
from typing import Any

from freebench._core.options import AnyOptions, load, updated
from freebench._core.script import interpreter, supervisor
from freebench._engine import native

SECONDS_FOR_LAST_RANK = 30


@dataclasses.dataclass(frozen=True)
class Settings:
    """What each process of the program is told."""

    config: str | None
    flags: dict[str, Any]
    out: str
    folder: str
    """The working folder at the start, to which the paths are relative."""
    program: list[str]
    rank: int | None
    """Of the launcher itself, as under `torchrun -m freebench run`. Its peers are then not its concern."""

    def path(self, given: str) -> str:
        return given if os.getcwd() == self.folder else os.path.join(self.folder, given)

    def options(self, **flags: object) -> AnyOptions:
        options = load(self.config and self.path(self.config), warns=False)
        options = updated(options, self.flags | {"out": self.path(self.out)} | flags)
        files = {name: self.path(file) for name in ("plan", "limits") if (file := getattr(options, name, ""))}
        return updated(options, files)

    @property
    def report(self) -> pathlib.Path:
        """The folder of all that this launcher has started."""
        return pathlib.Path(self.folder, self.out, "" if self.rank is None else f"rank{self.rank}")


def claim(out: str, rank: int | None) -> tuple[str, int]:
    """Clears a folder for the run, and holds it until the program ends. Returns it, and the lock's descriptor."""
    for number in itertools.count():
        root = os.path.join(out, f"concurrent{number}") if number else out
        try:
            os.makedirs(root, exist_ok=True)
            lock = os.open(os.path.join(root, ".lock"), os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise ValueError(f"out: cannot write in '{out}' ({error.strerror}); choose another folder") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_NB | (fcntl.LOCK_EX if rank is None else fcntl.LOCK_SH))
        except BlockingIOError:
            os.close(lock)
            continue
        except OSError:  # the file system has no locks
            pass
        if native.prepare_out(root, rank).samefile(root):
            os.set_inheritable(lock, True)
            return root, lock
        os.close(lock)
    raise AssertionError("unreachable")


def _command(settings: Settings) -> tuple[list[str], dict[str, str]]:
    environment = interpreter.environment("freebench._cli.launched", dataclasses.asdict(settings))
    return interpreter.command(settings.program), environment


def become(settings: Settings) -> None:
    """The program takes this process's place, with its number, its signals and its exit status."""
    os.execve(sys.executable, *_command(settings))


def supervise(settings: Settings) -> int:
    return supervisor.supervise(*_command(settings))


def exit_like(status: int) -> None:
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)
