"""The `freebench` command."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._engine import __version__, native
from ._plan import Plan, named_modules, require_modules
from ._programs import execute
from ._rescue import rescue_subject
from ._roots import Roots
from ._run import observer
from ._subjects import ScriptStep

_BAD_USAGE = 2
_NOT_RESCUED = 3


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="freebench", description="Find the unstable operators of a PyTorch run.")
    parser.add_argument("--version", action="version", version=f"freebench {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {
        name: subparsers.add_parser(
            name,
            allow_abbrev=False,
            usage=f"freebench {name} [options] (script.py | -m module) [its arguments]",
            help=text,
        )
        for name, text in {
            "run": "run a Python script and check its operators",
            "rescue": "find the fewest modules or lines that must be kept wide in one step of a script",
        }.items()
    }

    run = commands["run"]
    run.add_argument("--config", metavar="FILE", help="a YAML or JSON file of options, which flags override")
    for name, text, is_switch in native.option_help():
        flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        action = "store_true" if is_switch else "append"
        run.add_argument(*flags, action=action, default=argparse.SUPPRESS, help=text.replace("%", "%%"))

    rescue = commands["rescue"]
    rescue.add_argument("--step", type=int, default=0, help="the optimizer step to rescue, counted from 0 (default: 0)")
    rescue.add_argument("--tolerance", type=float, help="the relative error allowed (default: by the dtype)")
    rescue.add_argument("--out", default="freebench-out", help="the folder for plan.yaml (default: freebench-out)")

    for command in commands.values():
        command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
        command.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser, commands


@contextmanager
def _refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        print(f"freebench: {error}", file=sys.stderr)
        sys.exit(_BAD_USAGE)


def _check_plan_before_first_update(file: str, stack: ExitStack) -> None:
    """A script's model is not known until it has been called."""
    plan, roots = Plan.load(file), Roots()

    def check(*_: object) -> None:
        if roots.models:
            roots.stop()
            modules = named_modules(("", model) for model in roots.models)
            roots.models.clear()
            with _refusing_bad_input():
                require_modules(plan, modules)

    stack.callback(roots.stop)
    stack.enter_context(register_optimizer_step_pre_hook(check))


def _run(options: dict[str, Any], program: Sequence[str], as_module: bool) -> None:
    with ExitStack() as stack:
        with _refusing_bad_input():
            watched = observer(None, options.pop("config"), options)
            if file := options.get("plan"):
                _check_plan_before_first_update(file, stack)
            stack.enter_context(watched)
        execute(program, as_module)


def _rescue(options: dict[str, Any], program: Sequence[str], as_module: bool) -> None:
    with _refusing_bad_input():
        if options["step"] < 0:
            raise ValueError(f"step: expected a number from 0 up, got {options['step']}")
        subject = ScriptStep(program, as_module, options["step"])
        result = rescue_subject(subject, options["tolerance"], options["out"], quiet=False)
    if result.outcome not in ("rescued", "not needed"):
        sys.exit(_NOT_RESCUED)


def main(arguments: Sequence[str] | None = None) -> None:
    parser, commands = _parsers()
    known, unknown = parser.parse_known_args(arguments)
    options = vars(known)
    name, module, script = options.pop("command"), options.pop("module"), options.pop("script")
    program = [*module, *script] if module else script[script[:1] == ["--"] :]

    if unknown:
        if name == "run":
            with _refusing_bad_input():  # the engine knows the nearest spelling
                native.Options().set(unknown[0].lstrip("-").partition("=")[0].replace("-", "_"), "null")
        commands[name].error(f"unrecognized arguments: {' '.join(unknown)}")
    if not program:
        commands[name].error("name a script, or a module after -m")
    if not module and not os.path.exists(program[0]):
        commands[name].error(f"there is no script {program[0]!r}")
    # A flag that is given twice adds to a list.
    options = {key: ",".join(value) if isinstance(value, list) else value for key, value in options.items()}
    (_run if name == "run" else _rescue)(options, program, bool(module))
