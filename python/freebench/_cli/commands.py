"""What each command does."""

import functools
import importlib
import os
import pathlib
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .._advise.advise import advise_step
from .._agreement.causal import invariances
from .._compare import dumps as records
from .._compare.comparison import Comparison
from .._doctor import checks as doctor
from .._engine import native
from .._replay.reproducer import Reproducer
from .._report.changes import SEVERITIES, changes, findings_in
from .._report.folder import publish
from .._rescue.rescue import rescue_step
from .._rescue.steps import ScriptStep
from .._watch.host import Host, current_rank, print_text
from .._watch.options import load, updated
from . import gate, launch
from .arguments import parsers

_BAD_USAGE = 2


@contextmanager
def _refusing_bad_input(*others: type[Exception]) -> Iterator[None]:
    kinds: tuple[type[Exception], ...] = (ValueError, *others)
    try:
        yield
    except kinds as error:
        print_text(f"freebench: {error}\n")
        sys.exit(_BAD_USAGE)


def _open_files(options: native.Options) -> None:
    """A bad plan or file of limits must be refused before the program starts."""
    out = options.out
    with tempfile.TemporaryDirectory() as scratch:
        host = Host(None)
        host.is_silent = True
        native.Session(updated(options, {"out": scratch}), host).finish()
    updated(options, {"out": out})


def _run(flags: dict[str, Any], program: Sequence[str], as_module: bool, owns_process: bool) -> None:
    baseline, severity, config = flags.pop("baseline"), flags.pop("fail_on"), flags.pop("config")
    with _refusing_bad_input():
        known = findings_in(baseline) if baseline else None  # before this run may replace it
        options = updated(load(config), flags)
        if isinstance(options, native.Options) and (options.plan or options.limits):
            _open_files(options)
        out, lock = launch.claim(options.out, current_rank())
    arguments = ["-m"] * as_module + list(program)
    settings = launch.Settings(config, flags, out, os.getcwd(), arguments, current_rank())
    has_gate = bool(severity or baseline)
    if owns_process and not has_gate:
        launch.become(settings)
    try:
        if status := launch.supervise(settings):
            launch.exit_like(status)
        code, reason = gate.verdict(settings, severity or SEVERITIES[0], known) if has_gate else (0, "")
    finally:
        os.close(lock)
    if code:
        print_text(f"freebench: failing {reason}\n")
        sys.exit(code)


def _report(folder: pathlib.Path) -> None:
    print_text(publish(folder))


def _import(modules: Sequence[str]) -> None:
    sys.path.insert(0, os.getcwd())
    for module in modules:
        importlib.import_module(module)


def _doctor(device: str | None, modules: Sequence[str]) -> None:
    _import(modules)
    if not doctor.examine(doctor.find_device(device), functools.partial(print, flush=True)):
        sys.exit(gate.FAULT_REMAINS)


def _replay(file: str, device: str | None, modules: Sequence[str], source: str | None) -> None:
    _import(modules)
    reproducer = Reproducer(file, device)
    replayed = reproducer.replay()
    print_text(replayed.summary())
    if source:
        pathlib.Path(source).write_text(reproducer.script(), "utf-8")
    if replayed.is_still_there:
        sys.exit(gate.FAULT_REMAINS)


def _compare(a: pathlib.Path, b: pathlib.Path, mapping: pathlib.Path | None, out: pathlib.Path | None) -> None:
    if not (mapping or out or records.find(a) or records.find(b)):
        return print_text(changes(findings_in(a), findings_in(b)).summary())
    comparison, out = Comparison((a, b), mapping), out or pathlib.Path("freebench-comparison")
    comparison.run(out)
    print_text(comparison.summary() + f"  table: {out / 'comparison.csv'}\n  page: {out / 'comparison.html'}\n")


def _invariances(
    model: str, checks: str, dtype: str, device: str, attention: str | None, tokens: int, out: str
) -> None:
    models = importlib.import_module("transformers").AutoModelForCausalLM
    loaded = models.from_pretrained(
        model, dtype=dtype, attn_implementation=attention, use_safetensors=True, trust_remote_code=False
    )
    results = invariances(loaded.to(device), tokens, checks=checks, out=out).values()
    if not all(each.holds for each in results):
        sys.exit(gate.FAULT_REMAINS if any(each.findings for each in results) else gate.NOT_CHECKED)


_WITHOUT_SCRIPT: dict[str, Callable[..., None]] = {
    "invariances": _invariances,
    "report": _report,
    "replay": _replay,
    "compare": _compare,
    "doctor": _doctor,
}


def _script_step(options: dict[str, Any], program: Sequence[str], as_module: bool) -> ScriptStep:
    if options["step"] < 0:
        raise ValueError(f"step: expected a number from 0 up, got {options['step']}")
    return ScriptStep(program, as_module, options["step"])


def _advise(options: dict[str, Any], program: Sequence[str], as_module: bool) -> None:
    with _refusing_bad_input():
        advise_step(
            _script_step(options, program, as_module), options["to"], options["tolerance"], options["out"], quiet=False
        )


def _rescue(options: dict[str, Any], program: Sequence[str], as_module: bool) -> None:
    with _refusing_bad_input():
        result = rescue_step(
            _script_step(options, program, as_module), options["tolerance"], options["out"], quiet=False
        )
    if result.outcome not in ("rescued", "not needed"):
        sys.exit(gate.FAULT_REMAINS)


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
    if name in _WITHOUT_SCRIPT:
        with _refusing_bad_input(OSError, ImportError, RuntimeError):
            return _WITHOUT_SCRIPT[name](**options)

    module, script = options.pop("module"), options.pop("script")
    program = [*module, *script] if module else script[script[:1] == ["--"] :]
    if not program:
        commands[name].error("name a script, or a module after -m")
    if not module and not os.path.exists(program[0]):
        commands[name].error(f"there is no script {program[0]!r}")
    # A flag that is given twice adds to a list.
    options = {key: ",".join(value) if isinstance(value, list) else value for key, value in options.items()}
    if name == "run":
        return _run(options, program, bool(module), owns_process=arguments is None)
    (_rescue if name == "rescue" else _advise)(options, program, bool(module))
