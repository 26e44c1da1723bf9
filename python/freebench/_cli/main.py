"""From the command line to one command, and from its result to the exit status."""

import argparse
import contextlib
import dataclasses
import importlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from freebench import _builds
from freebench._build import VERSION
from freebench._core.report.results import finite
from freebench._core.script import ScriptError

from .arguments import parsers

_BAD_USAGE = 2
_JSON_FORMAT = 1


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Also that of a script's children, and of its C++."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _plain(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return str(value)
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if not each.name.startswith("_")}


def _take_program(options: dict[str, Any], parser: argparse.ArgumentParser, may_be_record: bool) -> None:
    module, script = options.pop("module"), options.pop("script")
    program = [*module, *script] if module else script[script[:1] == ["--"] :]
    if not program:
        parser.error("name a script, or a module after -m")
    if not module and not os.path.exists(program[0]):
        parser.error(f"there is no script {'or record ' * may_be_record}{program[0]!r}")
    options["program"] = ["-m"] * bool(module) + program


def _is_record(path: str) -> bool:
    return os.path.isdir(path) or path.lower().endswith(".json")


def _execute(
    name: str, options: dict[str, Any], unknown: list[str], parser: argparse.ArgumentParser
) -> tuple[object, int]:
    if unknown and name == "run":  # the engine knows the nearest spelling
        native = importlib.import_module("freebench._engine").native
        native.Options().set(unknown[0].lstrip("-").partition("=")[0].replace("-", "_"), "null")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if name == "build":
        folder = _builds.build(VERSION)
        print(f"freebench: built into {folder}", file=sys.stderr)
        return {"folder": folder}, 0
    if "script" in options:
        _take_program(options, parser, name == "verify")
    if name == "verify":
        options["is_record"] = _is_record(options["program"][0])
    return getattr(importlib.import_module("freebench._cli.commands"), name)(**options)  # type: ignore[no-any-return]


def main(arguments: Sequence[str] | None = None) -> None:
    parser, commands = parsers()
    known, unknown = parser.parse_known_args(arguments)
    name = known.command
    if name == "verify" and known.script[1:] and _is_record(known.script[0]):  # what follows a record is ours
        known = commands[name].parse_args([*known.script[1:], known.script[0]], known)
    options = {
        key: value for key, value in vars(known).items() if key not in ("command", "framework", "json", "ignored")
    }
    if name == "run":
        options["may_replace_process"] = arguments is None and not known.json
    try:
        with _stdout_to_stderr() if known.json else contextlib.nullcontext():
            result, status = _execute(name, options, unknown, commands[name])
    except ScriptError as error:
        print(f"{error.errors}freebench: {error}", file=sys.stderr)
        result, status = {"error": str(error)}, error.status
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        print(
            f"freebench: {''.join(each if each.isprintable() or each == chr(10) else '?' for each in str(error))}",
            file=sys.stderr,
        )
        result, status = {"error": str(error)}, _BAD_USAGE
    if known.json:
        document = {"format": _JSON_FORMAT, "command": name, "status": status, "result": result}
        print(json.dumps(finite(json.loads(json.dumps(document, default=_plain))), indent=1), flush=True)
    if status < 0:
        importlib.import_module("freebench._cli.launch").exit_like(status)
    if status:
        sys.exit(status)
