"""What the engine asks of the Python program around it."""

import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import CodeType

import torch

from ._terminal import coloured

Models = torch.nn.Module | Sequence[torch.nn.Module] | Mapping[str, torch.nn.Module] | None


class FreebenchWarning(UserWarning):
    """freebench could not do something that it was asked to. The program goes on."""


@dataclass(frozen=True)
class Landmarks:
    """How to read Python's stack."""

    module_call: CodeType
    backward_call: CodeType
    folders: list[tuple[str, bool]]
    """Path prefixes, and whether their code is the user's. The first that fits decides; by default it is."""


def _landmarks() -> Landmarks:
    standard = sysconfig.get_path("stdlib")
    folders = [
        (os.path.dirname(torch.__file__), False),
        (os.path.dirname(__file__), False),
        (os.path.join(standard, "site-packages"), True),
        (standard, False),
    ]
    return Landmarks(
        module_call=torch.nn.Module._call_impl.__code__,
        backward_call=torch.autograd.graph._engine_run_backward.__code__,
        folders=[(folder + os.sep, is_users) for folder, is_users in folders] + [("<frozen ", False)],
    )


def users_lines() -> list[tuple[str, int]]:
    """The user's frames on the stack, innermost first."""
    folders = _landmarks().folders
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    return [each for each in frames if next((is_users for path, is_users in folders if each[0].startswith(path)), True)]


def by_path(model: Models) -> dict[str, torch.nn.Module]:
    models: dict[str, object]
    if model is None:
        models = {}
    elif isinstance(model, Mapping):
        models = {str(path): each for path, each in model.items()}
    elif isinstance(model, list | tuple):
        models = {str(index): each for index, each in enumerate(model)}
    else:
        models = {"": model}
    modules = {}
    for path, each in models.items():
        if not isinstance(each, torch.nn.Module):
            raise ValueError(f"model: expected a torch.nn.Module, or a list or dict of them, got {type(each).__name__}")
        modules[path] = each
    return modules


def current_rank() -> int | None:
    """None outside a distributed job."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


def say(text: str) -> None:
    sys.stdout.flush()
    print(coloured(text), end="", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    try:
        warnings.warn_explicit(message, FreebenchWarning, "freebench", 0)
    except FreebenchWarning:  # the program has made warnings errors, and this one must not end it
        say(f"freebench: warning: {message}\n")


class Front:
    warn = staticmethod(warn)
    print = staticmethod(say)

    def __init__(self, model: Models) -> None:
        self.models = by_path(model)
        self.landmarks = _landmarks()
        self.was_in_job = False

    def rank(self) -> int | None:
        rank = current_rank()
        self.was_in_job |= rank is not None
        return rank
