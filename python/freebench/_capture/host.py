"""What the engine asks of the Python program around it."""

import linecache
import os
import traceback
from types import FrameType

import torch

from freebench._core import _torch, failures, scalars, sources
from freebench._core.finfo_uses import limits_in_use
from freebench._core.interrupts import is_interrupt
from freebench._core.markers import stack_markers
from freebench._core.messages import print_text, warn
from freebench._core.models import Models, by_path
from freebench._core.own_state import OwnState
from freebench._core.progress import StepProgress
from freebench._core.ranks import current_rank
from freebench._engine import native

from .processes import CHILD_PROCESSES
from .scope import has_compiled_functions, let_higher_order_operators_pass
from .steps import is_optimizer_step
from .subclasses import SubclassMode

_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")

native.set_interrupt_test(is_interrupt)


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


class Host:
    framework = "pytorch"
    describe_stack = staticmethod(describe_stack)
    note_state = OwnState
    limits_in_use = staticmethod(limits_in_use)
    source_line = staticmethod(sources.source_line)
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
        self._unseen_before = failures.unseen.copy()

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
        counts = failures.unseen - self._unseen_before
        counts[CHILD_PROCESSES] -= self.watched_children
        counts.update(f"{what}, for lack of {name}" for name, what in self.missing_names().items())
        return dict(+counts)

    def rank(self) -> int | None:
        rank = self.job[0] if self.job else current_rank()
        self.was_in_job |= rank is not None
        return rank
