"""The `freebench` command."""

import argparse
import os
import runpy
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from types import TracebackType

from ._engine import __version__, native
from ._run import observer


def _parsers() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    parser = argparse.ArgumentParser(prog="freebench", description="Find the unstable operators of a PyTorch run.")
    parser.add_argument("--version", action="version", version=f"freebench {__version__}")
    run = parser.add_subparsers(dest="command", required=True).add_parser(
        "run",
        allow_abbrev=False,
        usage="freebench run [options] (script.py | -m module) [its arguments]",
        help="run a Python script and check its operators",
    )
    run.add_argument("--config", metavar="FILE", help="a YAML or JSON file of options, which flags override")
    for name, text, is_switch in native.option_help():
        flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        if is_switch:
            run.add_argument(*flags, action="store_true", default=argparse.SUPPRESS, help=text)
        else:
            run.add_argument(*flags, action="append", default=argparse.SUPPRESS, help=text.replace("%", "%%"))
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    run.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser, run


def _own_frames_removed(traceback: TracebackType | None) -> TracebackType | None:
    while traceback is not None and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        traceback = traceback.tb_next
    return traceback


def _execute(program: Sequence[str], as_module: bool) -> None:
    """Run a program as `python` would, with its argv, its import path and its own traceback."""
    sys.argv = list(program)
    try:
        if as_module:
            sys.path[0] = os.getcwd()
            runpy.run_module(program[0], run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
            runpy.run_path(os.path.abspath(program[0]), run_name="__main__")
    except Exception as error:
        traceback = _own_frames_removed(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        sys.exit(1)


def main(arguments: Sequence[str] | None = None) -> None:
    parser, run = _parsers()
    known, unknown = parser.parse_known_args(arguments)
    options = vars(known)
    del options["command"]
    module, script = options.pop("module"), options.pop("script")
    # A flag that is given twice adds to a list. An unknown one goes to the engine, which knows the nearest spelling.
    options = {name: ",".join(value) if isinstance(value, list) else value for name, value in options.items()}
    options |= {flag.lstrip("-").partition("=")[0].replace("-", "_"): None for flag in unknown}
    program = [*module, *script] if module else script[script[:1] == ["--"] :]

    with ExitStack() as stack:
        try:
            watched = observer(None, options.pop("config"), options)
            if unknown:
                run.error(f"unrecognized arguments: {' '.join(unknown)}")
            if not program:
                run.error("name a script, or a module after -m")
            if not module and not os.path.exists(program[0]):
                run.error(f"there is no script {program[0]!r}")
            stack.enter_context(watched)
        except ValueError as error:
            run.exit(2, f"freebench: {error}\n")
        _execute(program, as_module=bool(module))
