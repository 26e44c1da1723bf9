"""The `freebench` command."""

import argparse
import importlib
import json
import os
import pathlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _dumps, _page
from ._changes import SEVERITIES, changes, failing, findings_in
from ._comparison import Comparison
from ._engine import __version__, native
from ._front import say
from ._plan import Plan, named_modules, require_modules
from ._programs import execute
from ._reproducer import Reproducer
from ._rescue import rescue_subject
from ._results import read_finding
from ._roots import Roots
from ._run import Run, observer
from ._subjects import ScriptStep
from ._terminal import next_steps

_BAD_USAGE = 2
_FAULT_REMAINS = 3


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

    run.add_argument("--fail-on", choices=SEVERITIES, help="exit 3 if there is a finding of this severity or above")
    run.add_argument("--baseline", metavar="REPORT", help="an earlier report or its folder; its findings do not fail")

    rescue = commands["rescue"]
    rescue.add_argument("--step", type=int, default=0, help="the optimizer step to rescue, counted from 0 (default: 0)")
    rescue.add_argument("--tolerance", type=float, help="the relative error allowed (default: by the dtype)")
    rescue.add_argument("--out", default="freebench-out", help="the folder for plan.yaml (default: freebench-out)")

    for command in commands.values():
        command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
        command.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    report = commands["report"] = subparsers.add_parser(
        "report", help="merge a run's ranks, and write its page and tables"
    )
    report.add_argument("folder", type=pathlib.Path, help="the run's `out`")
    replay = commands["replay"] = subparsers.add_parser(
        "replay", help="run a reproducer; exit 3 if the fault is still there"
    )
    replay.add_argument("file")
    replay.add_argument("--device", help="run it there instead, such as cpu or cuda:0")
    replay.add_argument(
        "--import", dest="modules", action="append", default=[], metavar="MODULE", help="for a custom operator"
    )
    replay.add_argument("--script", dest="source", metavar="FILE", help="also write a plain PyTorch script")
    compare = commands["compare"] = subparsers.add_parser(
        "compare", help="find where two records part; or what appeared, went or got worse between two reports"
    )
    compare.add_argument(
        "a", metavar="A", type=pathlib.Path, help="a run's `out`, msprobe's dump_path, or a part of one"
    )
    compare.add_argument(
        "b", metavar="B", type=pathlib.Path, help="of records, the reference; of reports, the later one"
    )
    compare.add_argument("--mapping", metavar="FILE", type=pathlib.Path, help="YAML, from A's module paths to B's")
    compare.add_argument(
        "--out", type=pathlib.Path, help="the folder for the table and the page (default: freebench-comparison)"
    )
    return parser, commands


@contextmanager
def _refusing_bad_input(*others: type[Exception]) -> Iterator[None]:
    kinds: tuple[type[Exception], ...] = (ValueError, *others)
    try:
        yield
    except kinds as error:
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
    baseline, severity = options.pop("baseline"), options.pop("fail_on")
    with ExitStack() as stack:
        with _refusing_bad_input():
            known = findings_in(baseline) if baseline else []  # before this run may replace it
            watched = observer(None, options.pop("config"), options)
            if file := options.get("plan"):
                _check_plan_before_first_update(file, stack)
            stack.enter_context(watched)
        if isinstance(watched, Run):
            watched._program = ["-m"] * as_module + list(program)
        kept: list[object] = []  # the program's tensors must outlive the watch, to count as kept
        try:
            kept.append(execute(program, as_module))
        except SystemExit as ending:
            if ending.code:
                raise
            kept.append(ending)
    if (severity or baseline) and isinstance(watched, Run):
        severity = severity or SEVERITIES[0]
        if failed := failing(watched.findings, known, severity):
            which = f"{len(failed)} {'new ' * bool(baseline)}at severity {severity} or above"
            say(f"freebench: failing on {which}, first {failed[0].file}:{failed[0].line}\n")
            sys.exit(_FAULT_REMAINS)


def _report(folder: pathlib.Path) -> None:
    text, summary = native.read_report(folder)
    report, out = json.loads(text), folder if folder.is_dir() else folder.parent
    page = _page.write(report, out)
    native.write_tables(out)
    warnings = "".join(f"  warning: {warning}\n" for warning in report["warnings"][:5])
    say(summary + warnings + next_steps([read_finding(record) for record in report["findings"]], page, out))


def _replay(file: str, device: str | None, modules: Sequence[str], source: str | None) -> None:
    sys.path.insert(0, os.getcwd())
    for module in modules:
        importlib.import_module(module)
    reproducer = Reproducer(file, device)
    replayed = reproducer.replay()
    say(replayed.summary())
    if source:
        pathlib.Path(source).write_text(reproducer.script(), "utf-8")
    if replayed.is_still_there:
        sys.exit(_FAULT_REMAINS)


def _compare(a: pathlib.Path, b: pathlib.Path, mapping: pathlib.Path | None, out: pathlib.Path | None) -> None:
    if not (mapping or out or _dumps.find(a) or _dumps.find(b)):
        return say(changes(findings_in(a), findings_in(b)).summary())
    comparison, out = Comparison((a, b), mapping), out or pathlib.Path("freebench-comparison")
    comparison.run(out)
    say(comparison.summary() + f"  table: {out / 'comparison.csv'}\n  page: {out / 'comparison.html'}\n")


_ON_FILES: dict[str, Callable[..., None]] = {"report": _report, "replay": _replay, "compare": _compare}


def _rescue(options: dict[str, Any], program: Sequence[str], as_module: bool) -> None:
    with _refusing_bad_input():
        if options["step"] < 0:
            raise ValueError(f"step: expected a number from 0 up, got {options['step']}")
        subject = ScriptStep(program, as_module, options["step"])
        result = rescue_subject(subject, options["tolerance"], options["out"], quiet=False)
    if result.outcome not in ("rescued", "not needed"):
        sys.exit(_FAULT_REMAINS)


def main(arguments: Sequence[str] | None = None) -> None:
    parser, commands = _parsers()
    known, unknown = parser.parse_known_args(arguments)
    options = vars(known)
    name = options.pop("command")

    if unknown:
        if name == "run":
            with _refusing_bad_input():  # the engine knows the nearest spelling
                native.Options().set(unknown[0].lstrip("-").partition("=")[0].replace("-", "_"), "null")
        commands[name].error(f"unrecognized arguments: {' '.join(unknown)}")
    if name in _ON_FILES:
        with _refusing_bad_input(OSError, ImportError, RuntimeError):
            return _ON_FILES[name](**options)

    module, script = options.pop("module"), options.pop("script")
    program = [*module, *script] if module else script[script[:1] == ["--"] :]
    if not program:
        commands[name].error("name a script, or a module after -m")
    if not module and not os.path.exists(program[0]):
        commands[name].error(f"there is no script {program[0]!r}")
    # A flag that is given twice adds to a list.
    options = {key: ",".join(value) if isinstance(value, list) else value for key, value in options.items()}
    (_run if name == "run" else _rescue)(options, program, bool(module))
