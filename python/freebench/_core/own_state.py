"""Tells whether a custom operator changes any of Python's state, which a second run would change again."""

import random
import sys
from types import FrameType

import numpy

from .markers import stack_markers
from .state import State


class OwnState:
    """Made before the operator, and called after it. A profile function shows it the operator's first frame."""

    def __init__(self) -> None:
        self._state = State(random.random, numpy.random.get_state.__self__, keeps_tensors=False)  # type: ignore[attr-defined]
        self._frame: FrameType | None = None
        self._shared: dict[str, object] = {}
        if sys.getprofile() is None:
            sys.setprofile(self._look)

    def _look(self, frame: FrameType, event: str, _argument: object) -> None:
        if event != "call" or not stack_markers().is_users(frame.f_code.co_filename):
            return
        sys.setprofile(None)
        try:
            variables = dict(frame.f_locals)
            self._state.add(*variables.values())
            self._state.add_globals(frame.f_code, frame.f_globals)
            self._frame, self._shared = frame, {name: variables.get(name) for name in frame.f_code.co_freevars}
        except Exception:  # the program's own objects may raise anything
            self._shared = {"": self}

    def __call__(self) -> bool:
        if sys.getprofile() == self._look:
            sys.setprofile(None)
        variables = self._frame.f_locals if self._frame else {}
        return any(variables.get(name) is not then for name, then in self._shared.items()) or self._state.has_changed()
