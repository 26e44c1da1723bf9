"""The command and the environment that start a program with freebench waiting in it."""

import ctypes
import functools
import json
import os
import pathlib
import signal
import subprocess
import sys
from collections.abc import Sequence

VARIABLE = "FREEBENCH_RUN"
"""See startup/sitecustomize.py."""
_PR_SET_PDEATHSIG = 1

die_with_parent = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
"""For a child to call before it executes the interpreter."""


def command(program: Sequence[str]) -> list[str]:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    typed = sys.orig_argv[: -len(sys.argv)]
    inherited = ["-B"] * (bool(os.environ.get("PYTHONDONTWRITEBYTECODE")) and "-B" not in typed)
    flags = [each for each in flags if each not in ("-E", "-I", *inherited)]
    flags += ["-u"] * ("-u" in typed)
    return [sys.executable, *flags, *program]


def environment(module: str, settings: object, is_trial: bool = False) -> dict[str, str]:
    """Each Python process makes a `module.Process` of the settings, once it has imported torch."""
    paths = [str(pathlib.Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        VARIABLE: "\n".join(["-", sys.prefix, "trial" if is_trial else "run", module, json.dumps(settings)]),
    }
