"""Hands keywords and files to the engine's one parser of options."""

import itertools
import json
import math
import os
import pathlib
import tempfile
from collections.abc import Mapping
from typing import TypeVar

from freebench._engine import native

from .messages import warn

Path = str | os.PathLike[str]
AnyOptions = native.Options | native.MonitorOptions
_Options = TypeVar("_Options", bound=AnyOptions)
_PATHS = ("out", "plan", "limits", "tensorboard")
_ENOUGH_TO_REFUSE = 100_001


def _plain(value: object) -> object:
    """What json lacks a spelling for."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range) and value.step == 1 and value:
        return f"{value.start}-{value.stop - 1}"
    if isinstance(value, range | set | frozenset):
        return list(itertools.islice(value, _ENOUGH_TO_REFUSE))
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value).removeprefix("torch.")


def load(config: Path | None, warns: bool = True) -> AnyOptions:
    if config is None:
        return native.Options()
    if not isinstance(config, str | os.PathLike):
        raise ValueError(f"config: expected the path of a YAML or JSON file, got {config!r}")
    if warns and native.is_empty_config(config):
        warn(f"config: '{os.fsdecode(config)}' is empty, so every option has its default")
    return native.load_msprobe_config(config, None) if native.is_msprobe_config(config) else native.load_options(config)


def updated(options: _Options, settings: Mapping[str, object]) -> _Options:
    for name, value in settings.items():
        if name in _PATHS and hasattr(options, name) and isinstance(value, str | bytes | os.PathLike) and value:
            if b"\0" in os.fsencode(value):
                raise ValueError(f"{name}: a path cannot hold a NUL character, and {value!r} does")
            setattr(options, name, os.fsencode(value))
            continue
        try:
            text = json.dumps(value, default=_plain, ensure_ascii=False)
        except (RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"{name}: expected a number, a text or a flat list, but: {error}") from None
        options.set(name, text)
    options.validate()
    return options


def require_tolerance(tolerance: object) -> None:
    if not (isinstance(tolerance, int | float) and 0 < tolerance < math.inf):
        raise ValueError(f"tolerance: expected a relative error above 0, such as 0.01, got {tolerance!r}")


def writable_folder(out: Path) -> pathlib.Path:
    try:
        pathlib.Path(out).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise ValueError(f"out: cannot write in {str(out)!r} ({error.strerror}); choose another folder") from None
    return pathlib.Path(out)
