"""What the engine asks of the Python program around it."""

import contextlib
import linecache
import os
import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from types import FrameType

import torch

from .. import _torch
from .._engine import native
from .._opaque import code as opaque
from .._report.terminal import coloured
from . import scalars
from .interrupts import is_interrupt
from .markers import stack_markers
from .own_state import OwnState
from .processes import CHILD_PROCESSES
from .progress import StepProgress
from .scope import has_compiled_functions, let_higher_order_operators_pass
from .steps import is_optimizer_step
from .subclasses import SubclassMode

Models = torch.nn.Module | Sequence[torch.nn.Module] | Mapping[str, torch.nn.Module] | None
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")

native.set_interrupt_test(is_interrupt)


class FreebenchWarning(UserWarning):
    """freebench could not do something that it was asked to. The program goes on."""


def users_lines() -> list[tuple[str, int]]:
    """The user's frames on the stack, innermost first."""
    markers = stack_markers()
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    return [each for each in frames if markers.is_users(each[0])]


def describe_stack(frame: FrameType) -> tuple[list[str], str]:
    """The user's frames as msprobe spells them, and the phase of training that they are in."""
    markers, frames, phases = stack_markers(), [], []
    for each, line in traceback.walk_stack(frame):
        file, function = each.f_code.co_filename, each.f_code.co_name
        if markers.is_users(file):
            frames.append(f"File {file}, line {line}, in {function}, \n {linecache.getline(file, line).strip()}")
        if each.f_code in (markers.module_call, markers.backward_call):
            phases.append("")  # as in an optimizer's closure
        elif file == torch.nn.utils.clip_grad.__file__:
            phases.append("clipping")
        elif is_optimizer_step(each.f_code):
            phases.append("optimizer")
    return [text.encode(errors="backslashreplace").decode() for text in frames], next(iter(phases), "")


def by_path(model: Models) -> dict[str, torch.nn.Module]:
    models: dict[str, object]
    if model is None:
        models = {}
    elif isinstance(model, Mapping):
        models = {str(path): each for path, each in model.items()}
    elif isinstance(model, list | tuple):
        models = {str(index): each for index, each in enumerate(model)}
    else:
        models = {"": model}
    modules = {}
    for path, each in models.items():
        if not isinstance(each, torch.nn.Module):
            raise ValueError(f"model: expected a torch.nn.Module, or a list or dict of them, got {type(each).__name__}")
        modules[path] = each
    return modules


def current_rank() -> int | None:
    """None outside a distributed job."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


def print_text(text: str) -> None:
    """The program may have closed or replaced either stream, or given it any encoding."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    with contextlib.suppress(Exception):
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        sys.stderr.write(coloured(text).encode(encoding, "backslashreplace").decode(encoding))
        sys.stderr.flush()


def warn(message: str) -> None:
    try:
        warnings.warn_explicit(message, FreebenchWarning, "freebench", 0)
    except Exception:  # the program has made warnings errors, or closed their stream
        print_text(f"freebench: warning: {message}\n")


opaque.warn = warn


class Host:
    framework = "pytorch"
    describe_stack = staticmethod(describe_stack)
    note_state = OwnState
    subclass_mode = SubclassMode()
    has_prepared_out = False
    is_silent = False
    will_compile = False
    watched_children = 0
    board: scalars.TensorBoard | None = None
    progress: StepProgress | None = None
    job: tuple[int, int] | None = None
    """The rank and the size of a process group that this process has been in."""

    def __init__(self, model: Models) -> None:
        self.models = by_path(model)
        self.markers = stack_markers()
        self.was_in_job = False
        let_higher_order_operators_pass()
        self._has_told_of_names = False
        self._unseen_before = opaque.unseen.copy()

    def warn(self, message: str) -> None:
        if not self.is_silent:
            warn(message)

    def print(self, text: str) -> None:
        if self.progress:
            self.progress.clear()
        if not self.is_silent:
            print_text(text)

    def log(self, step: int, values: dict[str, float]) -> None:
        if self.board is not None:
            self.board.log(step, values)
        if not self.is_silent:
            scalars.publish(step, values)

    def may_unhook(self) -> bool:
        """The hook is among torch.compile's guards, so each function would be compiled with it and without."""
        return not (self.will_compile or has_compiled_functions())

    def local_ranks(self) -> int:
        size = os.environ.get("LOCAL_WORLD_SIZE", "")
        if size.isdecimal():
            return int(size)
        if os.environ.get("MASTER_ADDR", "localhost") not in _THIS_MACHINE:
            return 0
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_world_size()
        return self.job[1] if self.job else 0

    def missing_names(self) -> dict[str, str]:
        missing = _torch.missing()
        if missing and not self._has_told_of_names:
            self._has_told_of_names = True
            self.warn(
                f"{', '.join(missing)} has changed in this release, so freebench may miss "
                f"{'; '.join(dict.fromkeys(missing.values()))}. The program goes on"
            )
        return missing

    def unseen(self) -> dict[str, int]:
        counts = opaque.unseen - self._unseen_before
        counts[CHILD_PROCESSES] -= self.watched_children
        counts.update(f"{what}, for lack of {name}" for name, what in self.missing_names().items())
        return dict(+counts)

    def rank(self) -> int | None:
        rank = self.job[0] if self.job else current_rank()
        self.was_in_job |= rank is not None
        return rank
