"""Tells the user's code from that of libraries."""

import functools
import importlib.util
import inspect
import os
import sys
import sysconfig
import tempfile
import traceback
from dataclasses import dataclass
from types import CodeType

import torch

from . import _torch, sources


@dataclass(frozen=True)
class StackMarkers:
    """How to read Python's stack."""

    module_call: CodeType
    backward_call: CodeType
    folders: list[tuple[str, bool]]
    """Path prefixes, and whether their code is the user's. The first that fits decides; by default it is."""

    name_of = staticmethod(sources.name_of)

    def is_users(self, file: str) -> bool:
        return next((is_users for path, is_users in self.folders if file.startswith(path)), True)


def _code_of(name: str) -> CodeType:
    """That of a missing function is on no stack."""
    code: CodeType = inspect.unwrap(_torch.find(name) or (lambda: None)).__code__
    return code


@functools.cache
def stack_markers() -> StackMarkers:
    standard = sysconfig.get_path("stdlib")
    libraries = map(importlib.util.find_spec, ("triton", "mindspore"))
    folders = [
        (os.path.dirname(torch.__file__), False),
        (os.path.dirname(os.path.dirname(__file__)), False),
        *((each, False) for library in libraries for each in getattr(library, "submodule_search_locations", ())),
        (os.path.join(standard, "site-packages"), True),
        (standard, False),
    ]
    compiled = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or os.path.join(tempfile.gettempdir(), "torchinductor_")
    generated = ["<frozen ", "<eval_with_key>", compiled]
    return StackMarkers(
        module_call=_code_of("Module._call_impl"),
        backward_call=_code_of("_engine_run_backward"),
        folders=[(folder + os.sep, is_users) for folder, is_users in folders] + [(each, False) for each in generated],
    )


def users_lines() -> list[tuple[str, int]]:
    """The user's frames on the stack, innermost first."""
    markers = stack_markers()
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    return [each for each in frames if markers.is_users(each[0])]
