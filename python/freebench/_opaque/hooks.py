"""Patches the libraries that run opaque code, once they are imported, for as long as any watch lasts."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
import torch._functorch.config

from .._engine import native
from .._watch.patches import patched
from . import functions, graphs, launches, regions
from .code import counting_failure


def _unseen(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For compilers and tuners: their calls are not the program's, and they choose by timings."""
    return native.run_ignored(lambda: original(*args, **kwargs))


_PATCHES: dict[str, list[tuple[str, Callable[..., Any]]]] = {
    "torch._dynamo.convert_frame": [("_compile", _unseen)],
    "torch._inductor.codecache": [("FxGraphHashDetails.__init__", graphs.key_by_source_lines)],
    "torch._inductor.compile_fx": [("fx_codegen_and_compile", graphs.keep_graph), ("_compile_fx_inner", _unseen)],
    "torch._inductor.output_code": [("CompiledFxGraph.__call__", regions.call_region)],
    "torch.autograd.function": [("BackwardCFunction.__init__", functions.before_forward)],
    "torch.cuda.graphs": [("CUDAGraph.replay", regions.count_replay)],
    "triton.runtime.autotuner": [("Autotuner._bench", _unseen)],
    "triton.runtime.interpreter": [("InterpretedFunction.run", launches.launch)],
    "triton.runtime.jit": [("JITFunction.run", launches.launch)],
}


class _Patches(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.watches = 0
        self.lock = threading.RLock()
        self._undo = ExitStack()
        self._finding: set[str] = set()

    def begin(self) -> None:
        sys.meta_path.insert(0, self)
        for name in _PATCHES.keys() & sys.modules.keys():
            self._patch(sys.modules[name])

    def end(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        self._undo.close()

    def _patch(self, module: ModuleType) -> None:
        for path, around in _PATCHES[module.__name__] if self.watches else ():
            with counting_failure("libraries"):  # these names are private
                owner, _, name = path.rpartition(".")
                self._undo.enter_context(patched(getattr(module, owner) if owner else module, name, around))

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _PATCHES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            loading = ExitStack()

            def load(original: Callable[[ModuleType], None], module: ModuleType) -> None:
                with loading:
                    original(module)
                self._patch(module)

            loading.enter_context(patched(spec.loader, "exec_module", load))
        return spec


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
            if keeps_inputs and not torch.accelerator.is_available():
                stack.enter_context(torch._functorch.config.patch(donated_buffer=False))
            yield
    finally:
        with _patches.lock:
            _patches.watches -= 1
            if _patches.watches == 0:
                _patches.end()
