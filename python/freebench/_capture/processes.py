"""Counts the processes that a program starts, and ends a watch before `exec` replaces its process."""

import multiprocessing.process
import os
import re
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from freebench._core.failures import unseen
from freebench._core.markers import stack_markers
from freebench._core.patches import patched
from freebench._core.script.interpreter import VARIABLE

CHILD_PROCESSES = "child processes"
_PYTHON = re.compile(r"(?:^|(?<=[\s;&|(]))\S*?(?:\bpython[\d.]*|\btorchrun|\baccelerate|\bdeepspeed)(?=\s|$)")
_IGNORES_ENVIRONMENT = re.compile(r"(?:\s+-[bBdOPqsuv]+|\s+-[WX]\s*\S+)*\s+-[bBdOPqsuv]*[EIS]")


def _is_lost(command: Any, environment: Mapping[Any, Any] | None) -> bool:
    """Whether it starts a Python program into which no launcher follows."""
    words = [command] if isinstance(command, str | bytes | os.PathLike) else list(command)
    found = _PYTHON.search(" ".join(map(os.fsdecode, words)))
    if found is None or _IGNORES_ENVIRONMENT.match(found.string, found.end()):
        return found is not None
    is_this_python = os.path.dirname(shutil.which(found[0]) or found[0]) == os.path.dirname(sys.executable)
    return not (is_this_python and VARIABLE in (os.environ if environment is None else environment))


def _is_programs_call() -> bool:
    """torch's compiler has helpers of its own, and so has freebench."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    on_the_way = (subprocess.__file__, __file__, patched.__wrapped__.__code__.co_filename)  # type: ignore[attr-defined]
    return stack_markers().is_users(next(each for each in files if each not in on_the_way))


def _count_process(original: Callable[..., None], *args: Any) -> None:
    unseen[CHILD_PROCESSES] += 1
    original(*args)


def _count_command(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    with suppress(Exception):
        if _is_lost(getattr(args[0], "args", args[0]), kwargs.get("env")) and _is_programs_call():
            unseen["Python programs that were started as commands"] += 1
    return result


def children_counted() -> ExitStack:
    """Until the result is closed."""
    stack = ExitStack()
    stack.enter_context(patched(multiprocessing.process.BaseProcess, "start", _count_process))
    stack.enter_context(patched(subprocess.Popen, "__init__", _count_command))
    stack.enter_context(patched(os, "system", _count_command))
    return stack


def before_exec(end: Callable[[], None]) -> ExitStack:
    """Until the result is closed. All of `os.exec*` come down to two functions, and some try several paths."""
    process = os.getpid()

    def replace(original: Callable[..., Any], path: Any, arguments: Any, *environment: Any) -> Any:
        if os.getpid() == process and not isinstance(path, int) and os.access(path, os.X_OK):
            unseen["restarts by exec"] += _is_lost([path, *arguments[1:]], next(iter(environment), None))
            end()
        return original(path, arguments, *environment)

    stack = ExitStack()
    for name in ("execv", "execve"):
        stack.enter_context(patched(os, name, replace))
    return stack
