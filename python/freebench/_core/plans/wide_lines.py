"""Runs some lines of a module wide. Their results stay wide until another line uses them."""

import functools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from freebench._core.markers import stack_markers
from freebench._core.messages import warn
from freebench._core.nests import is_floating, items_in, map_items, map_tensors

from .plan import PlannedModule
from .statements import Statement, find_statements
from .wide_forward import CASTS, Copy, WideCalls, WideForward, is_narrower

_MARK = "_freebench_dtype"
"""On a wide result: the dtype that it has in the program."""
_NO_ARITHMETIC = {"__get__", "__set__", "size", "dim", "numel", "stride", "__len__", "detach"}
_NO_ARITHMETIC |= {"register_hook", "retain_grad", "backward", "grad"}


@functools.cache
def _is_users(file: str) -> bool:
    return stack_markers().is_users(file)


def users_frame() -> FrameType:
    """The innermost one, whose line answers for the call in progress."""
    frame = sys._getframe()
    while frame.f_back is not None and not _is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _programs_dtype(tensor: torch.Tensor) -> torch.dtype:
    return getattr(tensor, _MARK, tensor.dtype)


def _narrowed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(_programs_dtype(tensor)) if hasattr(tensor, _MARK) else tensor


class _WideStatements(WideCalls):
    def __init__(self, outer: WideForward, statements: Sequence[Statement], moving: set[int]) -> None:
        """`moving` has the ids of the buffers that a call may write without a trace."""
        super().__init__(outer.wide)
        self._autocast, self._statements, self._moving = outer.autocast, statements, moving

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # a compiled function within the module has no lines
            return func(*args, **kwargs)
        if func == torch.Tensor.dtype.__get__ and hasattr(args[0], _MARK):  # type: ignore[attr-defined]
            return _programs_dtype(args[0])
        given = [each for each in items_in((args, kwargs)) if is_floating(each)]
        if getattr(func, "__name__", "") in _NO_ARITHMETIC:
            return self._as_given(func, args, kwargs, given)
        frame = users_frame()
        file, line = frame.f_code.co_filename, frame.f_lineno
        if any(each.first <= line <= each.last and each.file == file for each in self._statements):
            return self._wide_call(func, args, kwargs, given)
        copies = {id(each): Copy(each, _programs_dtype(each)) for each in given if hasattr(each, _MARK)}
        return self._on_copies(func, args, kwargs, copies, func)[0] if copies else func(*args, **kwargs)

    def _wide_call(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor]) -> Any:
        asked = [CASTS.get(func), *(each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype))]
        sized = [each for each in given if each.dim()] or given
        dtypes = [each for each in asked if each] or [_programs_dtype(each) for each in sized]
        copies = {id(each): Copy(each, self.wide) for each in given if is_narrower(each.dtype, self.wide)}

        def call(*args: Any, **kwargs: Any) -> Any:
            with self._autocast(given):
                return WideCalls.__torch_function__(self, func, (), args, kwargs)

        result, is_new = self._on_copies(func, args, kwargs, copies, call, is_cast=any(asked))
        if is_new and dtypes and is_narrower(own := functools.reduce(torch.promote_types, dtypes), self.wide):
            for each in items_in(result):
                if is_floating(each) and each.dtype == self.wide and all(each is not other for other in given):
                    setattr(each, _MARK, own)
        elif any(asked) and hasattr(result, _MARK):  # the program's own cast to the wide dtype has changed nothing
            return result.view_as(result)
        return result

    def _on_copies(
        self,
        func: Any,
        args: Any,
        kwargs: dict[str, Any],
        copies: dict[int, Copy],
        call: Callable[..., Any],
        is_cast: bool = False,
    ) -> tuple[Any, bool]:
        """Returns the result, and whether it was computed. A view must be one of the program's own tensor."""
        new = map_items(lambda x: copies[id(x)].wide if id(x) in copies else x, (args, kwargs), torch.Tensor)
        result = call(*new[0], **new[1])
        for each in copies.values():
            each.write_back(self, id(each.own) in self._moving)
        given = [each for each in items_in((args, kwargs)) if is_floating(each)]
        bases = [each._base for each in items_in(result) if isinstance(each, torch.Tensor) and each._base is not None]
        if any(base is each for base in bases for each in items_in(new)):
            return self._as_given(func, args, kwargs, given), False
        own = [each.own for each in copies.values() if each.wide is result and not is_cast]
        return (own[0], False) if own else (result, True)

    @staticmethod
    def _as_given(func: Any, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor]) -> Any:
        result = func(*args, **kwargs)
        for each in items_in(result) if given and hasattr(given[0], _MARK) else ():
            if is_floating(each) and each.dtype == given[0].dtype:
                setattr(each, _MARK, _programs_dtype(given[0]))
        return result


class WideLines(WideForward):
    """torch.compile has no lines to ask for, so there the whole module runs wide, and its casts are fused."""

    def __init__(self, module: torch.nn.Module, planned: PlannedModule) -> None:
        super().__init__(module, planned)
        self._planned = planned
        self._statements: list[Statement] | None = self._find()

    def __getstate__(self) -> dict[str, Any]:
        """Where it is loaded, the source may lie elsewhere."""
        return vars(self) | {"_statements": None}

    def _find(self) -> list[Statement]:
        """None of them, unless all are there."""
        statements, stale = find_statements(self._planned.lines, self.module)
        if stale:
            warn(
                f"plan: {stale[0]} is not the line that the plan was made for, so all of {self._planned.name!r} runs "
                "wide. Run the rescue again for a smaller plan"
            )
        return [] if stale else statements

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._statements is None:
            self._statements = self._find()
        if torch.compiler.is_compiling() or not self._statements:
            return super().__call__(*args, **kwargs)
        self.is_running = True
        try:
            output = self.repeat(self, args, kwargs)
        finally:
            self.is_running = False
            left = [args, kwargs, *(each._buffers for each in self.module.modules())]
            map_tensors(_narrowed, left, looks_into_objects=True, in_place=True)
        return output if self.stays_wide else map_tensors(_narrowed, output)

    def repeat(self, within: WideForward, args: Any, kwargs: Any) -> Any:
        if not self._statements:
            return super().repeat(within, args, kwargs)
        training = (each for each in within.module.modules() if each.training)
        moving = {id(buffer) for each in training for buffer in each._buffers.values()}
        with _WideStatements(self, self._statements, moving):
            return within.__wrapped__(*args, **kwargs)
