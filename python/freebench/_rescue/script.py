"""Runs the user's script or module within this process, as each trial of a rescue must."""

import os
import runpy
import sys
from collections.abc import Sequence
from types import TracebackType


def _own_frames_removed(traceback: TracebackType | None) -> TracebackType | None:
    while traceback is not None and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        traceback = traceback.tb_next
    return traceback


def execute(program: Sequence[str], as_module: bool) -> dict[str, object]:
    """Run a program as `python` would, with its argv, its import path and its own traceback. Returns its globals."""
    sys.argv = list(program)
    try:
        if as_module:
            sys.path[0] = os.getcwd()
            return runpy.run_module(program[0], run_name="__main__", alter_sys=True)
        sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
        return runpy.run_path(os.path.abspath(program[0]), run_name="__main__")
    except Exception as error:
        traceback = _own_frames_removed(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        sys.exit(1)
