"""freebench puts this folder on PYTHONPATH, so each Python process of the program begins here.

It waits for the program to import torch, and imports nothing itself that the program could notice.
"""

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

VARIABLE = "FREEBENCH_RUN"
"""Five lines: the main process's number or "-", the interpreter's prefix, "run" or "trial", the module whose Process
takes over, and its settings as JSON."""


def _run_real_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != here]
    sys.path_importer_cache.pop(here, None)
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _import_beside_program(name: str) -> "Any":
    """The program's own html.py must neither stand in for the standard one, nor be hidden by it."""
    first, folder = sys.path[:1], os.path.abspath(sys.path[0])
    entries = os.listdir(folder) if os.path.isdir(folder) else []
    local = {
        each.partition(".")[0]
        for each in entries
        if each.endswith(".py") or os.path.exists(f"{folder}/{each}/__init__.py")
    }
    local -= {"torch", "freebench", "__main__"}
    if not local:
        return __import__(name, fromlist=["*"])

    def by_local_name() -> "dict[str, Any]":
        return {key: each for key, each in list(sys.modules.items()) if key.partition(".")[0] in local}

    before = by_local_name()
    for key in before:
        if str(getattr(before.get(key.partition(".")[0]), "__file__", "")).startswith(folder + os.sep):
            del sys.modules[key]
    del sys.path[0]
    try:
        return __import__(name, fromlist=["*"])
    finally:
        sys.path[:0] = first
        for key in by_local_name().keys() - before.keys():
            del sys.modules[key]
        sys.modules.update(before)


class _AfterImport:
    """A finder that calls `then` once the first of some modules has been imported."""

    def __init__(self, names: "tuple[str, ...]", then: "Callable[[], None]") -> None:
        self._names, self._then = names, then

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in self._names:
            return None
        specs = (
            each.find_spec(name, path, target)
            for each in sys.meta_path
            if each is not self and hasattr(each, "find_spec")
        )
        spec: Any = next(filter(None, specs), None)

        def exec_module(module: "Any") -> None:
            del spec.loader.exec_module
            if self not in sys.meta_path:
                return spec.loader.exec_module(module)  # type: ignore[no-any-return]
            sys.meta_path.remove(self)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                sys.meta_path.insert(0, self)
                raise
            self._then()

        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = exec_module
        return spec


def _seed(name: str) -> None:
    """Before the program can draw from the module, or seed it by itself."""
    if name in sys.modules:
        sys.modules[name].seed(0)
    else:
        sys.meta_path.insert(0, _AfterImport((name,), lambda: _seed(name)))


def _start() -> None:
    if VARIABLE not in os.environ:
        return
    main, prefix, purpose, module, settings = os.environ[VARIABLE].split("\n", 4)
    if prefix != sys.prefix:
        return
    if main == "-":
        main = str(os.getpid())
        os.environ[VARIABLE] = main + os.environ[VARIABLE].removeprefix("-")
    processes = []

    def begin() -> None:
        try:
            processes.append(_import_beside_program(module).Process(settings, int(main)))
        except Exception as error:
            os.write(2, f"freebench: warning: this process is not watched ({error!r})\n".encode(errors="replace"))
            if purpose == "trial":  # nothing would stop it
                os._exit(1)

    def end() -> None:
        if processes:
            processes[0].end()
        elif os.getpid() == int(main) and purpose == "run":  # it is too late to import torch here
            code = f"import sys; del sys.path[0]; import {module}; {module}.conclude_unwatched(sys.argv[1])"
            environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
            os.spawnve(os.P_WAIT, sys.executable, [sys.executable, "-c", code, settings], environment)

    if purpose == "trial":
        _seed("random")
        _seed("numpy.random")
        __import__("weakref").finalize(sys, int)  # so that finalizers, which remove custom operators, run after `end`
    sys.meta_path.insert(0, _AfterImport(("torch", "freebench"), begin))
    atexit.register(end)  # first, and so it runs after the program's own


_start()
_run_real_sitecustomize()
