"""Tells the user's code from that of libraries."""

import functools
import importlib.util
import os
import sysconfig
import tempfile
from dataclasses import dataclass
from types import CodeType

import torch


@dataclass(frozen=True)
class StackMarkers:
    """How to read Python's stack."""

    module_call: CodeType
    backward_call: CodeType
    folders: list[tuple[str, bool]]
    """Path prefixes, and whether their code is the user's. The first that fits decides; by default it is."""

    def is_users(self, file: str) -> bool:
        return next((is_users for path, is_users in self.folders if file.startswith(path)), True)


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
        module_call=torch.nn.Module._call_impl.__code__,
        backward_call=torch.autograd.graph._engine_run_backward.__code__,
        folders=[(folder + os.sep, is_users) for folder, is_users in folders] + [(each, False) for each in generated],
    )
