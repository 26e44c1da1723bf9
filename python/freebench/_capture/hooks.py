"""Patches the libraries that run opaque code, once they are imported, for as long as any watch lasts."""

import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any

import torch
import wrapt

from freebench._core import _torch
from freebench._engine import native

from . import functions
from .compiled import graphs, recompiles, regions
from .processes import children_counted
from .scope import has_compiled_functions
from .triton import launches


def _unseen(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For the trials of compilers, tuners and pipelines. They choose by timings, or run on uninitialised memory."""
    return native.run_ignored(lambda: original(*args, **kwargs))


def _compile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _patches.before_compiling()
    return recompiles.compile_unseen(original, *args, **kwargs)


_PATCHES: dict[str, Callable[..., Any]] = {
    "_compile": _compile,
    "FxGraphHashDetails.__init__": graphs.key_by_source_lines,
    "fx_codegen_and_compile": graphs.keep_graph,
    "_compile_fx_inner": _unseen,
    "CompiledFxGraph.__call__": regions.call_region,
    "BackwardCFunction.__init__": functions.before_forward,
    "CUDAGraphTreeManager.run": regions.run_unchecked,
    "CUDAGraph.replay": regions.count_replay,
    "PipelineScheduleSingle._initialize_stage": _unseen,
    "PipelineScheduleMulti._initialize_stages": _unseen,
    "Autotuner._bench": _unseen,
    "InterpretedFunction.run": launches.launch,
    "JITFunction.run": launches.launch,
}
_MODULES = {_torch.NAMES[name].module for name in _PATCHES}


class _Patches:
    def __init__(self) -> None:
        self.watches = 0
        self.lock = threading.RLock()
        self._undo = ExitStack()
        self._awaited: set[str] = set()
        self.keeping_inputs: list[ExitStack] = []
        """One for each watch that asks for it, until something is compiled."""

    def stop_waiting(self, stack: ExitStack) -> None:
        self.keeping_inputs = [each for each in self.keeping_inputs if each is not stack]

    def before_compiling(self) -> None:
        """Not earlier, since asking for an accelerator starts it, and the program may not have chosen one yet."""
        waiting, self.keeping_inputs = self.keeping_inputs, []
        if waiting and not torch.accelerator.is_available():
            with suppress(ImportError, AttributeError):  # it is then among the missing names
                config = importlib.import_module(_torch.NAMES["donated_buffer"].module)
                waiting[0].enter_context(config.patch(donated_buffer=False))

    def begin(self) -> None:
        self._undo.enter_context(children_counted())
        if has_compiled_functions():
            self._undo.enter_context(_torch.patch("_callback_from_stance", recompiles.allow_compiling))
        for name in _MODULES - self._awaited:
            self._awaited.add(name)
            wrapt.register_post_import_hook(self._patch, name)  # which calls it at once if it can

    def end(self) -> None:
        self._undo.close()

    def _patch(self, module: ModuleType) -> None:
        self._awaited.discard(module.__name__)
        for name, around in _PATCHES.items() if self.watches else ():
            if _torch.NAMES[name].module == module.__name__:
                self._undo.enter_context(_torch.patch(name, around))
        recompiles.count_versions_apart()


_patches = _Patches()


@contextmanager
def opaque_code_watched(keeps_inputs: bool = False) -> Iterator[None]:
    """With `keeps_inputs`, a backward that is compiled for the CPU meanwhile leaves its inputs as they were."""
    with _patches.lock:
        _patches.watches += 1
        if _patches.watches == 1:
            _patches.begin()
    try:
        with ExitStack() as stack:
            if keeps_inputs:
                _patches.keeping_inputs.append(stack)
                stack.callback(_patches.stop_waiting, stack)
            yield
    finally:
        with _patches.lock:
            _patches.watches -= 1
            if _patches.watches == 0:
                _patches.end()
