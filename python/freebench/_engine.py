"""Loads the build of the C++ engine that fits this torch."""

import importlib
import importlib.machinery
import importlib.util
import shlex
import sys
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from . import _builds
from ._build import VERSION

__version__: str = VERSION


def _load() -> ModuleType:
    name = f"freebench.{_builds.name_for(torch.__version__)}"
    if importlib.util.find_spec(name) is None:
        cached = importlib.machinery.PathFinder.find_spec(name, [str(_builds.cache(VERSION))])
        if cached is None:
            raise ImportError(
                f"freebench has no build for torch {torch.__version__}. Make one, with a C++20 compiler and no root: "
                f"{shlex.quote(sys.executable)} -m freebench build"
            )
        sys.modules[name] = importlib.util.module_from_spec(cached)
    return importlib.import_module(f"{name}._native")


if TYPE_CHECKING:
    from . import _native as native
else:
    native = _load()

__all__ = ["__version__", "native"]
