"""What each command does."""

import importlib
import json
import os
import pathlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._compare import dumps as records
from .._compare.comparison import Comparison
from .._engine import native
from .._replay.reproducer import Reproducer
from .._report import page
from .._report.changes import SEVERITIES, changes, failing, findings_in
from .._report.results import read_finding
from .._report.terminal import next_steps, shown_path
from .._rescue.plan import Plan, named_modules, require_modules
from .._rescue.rescue import rescue_step
from .._rescue.script import execute
from .._rescue.steps import ScriptStep
from .._watch.host import print_text
from .._watch.models import ModelFinder
from .._watch.run import Run, observer
from .arguments import parsers

_BAD_USAGE = 2
_FAULT_REMAINS = 3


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
    plan, finder = Plan.load(file), ModelFinder()

    def check(*_: object) -> None:
        if finder.models:
            finder.stop()
            modules = named_modules(("", model) for model in finder.models)
            finder.models.clear()
            with _refusing_bad_input():
                require_modules(plan, modules)

    stack.callback(finder.stop)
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
            print_text(f"freebench: failing on {which}, first {shown_path(failed[0].file)}:{failed[0].line}\n")
            sys.exit(_FAULT_REMAINS)


def _report(folder: pathlib.Path) -> None:
    text, summary = native.read_report(folder)
    report, out = json.loads(text), folder if folder.is_dir() else folder.parent
    file = page.write(report, out)
    native.write_tables(out)
    warnings = "".join(f"  warning: {warning}\n" for warning in report["warnings"][:5])
    print_text(summary + warnings + next_steps([read_finding(record) for record in report["findings"]], file, out))


def _replay(file: str, device: str | None, modules: Sequence[str], source: str | None) -> None:
    sys.path.insert(0, os.getcwd())
    for module in modules:
        importlib.import_module(module)
    reproducer = Reproducer(file, device)
    replayed = reproducer.replay()
    print_text(replayed.summary())
    if source:
        pathlib.Path(source).write_text(reproducer.script(), "utf-8")
    if replayed.is_still_there:
        sys.exit(_FAULT_REMAINS)


def _compare(a: pathlib.Path, b: pathlib.Path, mapping: pathlib.Path | None, out: pathlib.Path | None) -> None:
    if not (mapping or out or records.find(a) or records.find(b)):
        return print_text(changes(findings_in(a), findings_in(b)).summary())
    comparison, out = Comparison((a, b), mapping), out or pathlib.Path("freebench-comparison")
    comparison.run(out)
    print_text(comparison.summary() + f"  table: {out / 'comparison.csv'}\n  page: {out / 'comparison.html'}\n")


_ON_FILES: dict[str, Callable[..., None]] = {"report": _report, "replay": _replay, "compare": _compare}


def _rescue(options: dict[str, Any], program: Sequence[str], as_module: bool) -> None:
    with _refusing_bad_input():
        if options["step"] < 0:
            raise ValueError(f"step: expected a number from 0 up, got {options['step']}")
        step = ScriptStep(program, as_module, options["step"])
        result = rescue_step(step, options["tolerance"], options["out"], quiet=False)
    if result.outcome not in ("rescued", "not needed"):
        sys.exit(_FAULT_REMAINS)


def main(arguments: Sequence[str] | None = None) -> None:
    parser, commands = parsers()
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
