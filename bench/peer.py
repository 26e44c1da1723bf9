"""msprobe, in a process of its own: it wraps torch's functions for good, which would slow the plain pass."""

import contextlib
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy
import torch
from modes import Mode
from workloads import Workload, seconds


def start(folder: Path, workload: Workload, mode: Mode, out: str) -> Callable[[], None]:
    """Returns one pass under msprobe. From here on, this process prints nothing."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, sys.stdout.fileno())
    sys.path.append(str(folder))
    # What it needs to run on a current stack, and in one process.
    numpy.unicode_ = numpy.str_
    if not hasattr(torch.jit, "script"):
        torch.jit.script = torch.jit._script
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", init_method=f"file://{out}/group", rank=0, world_size=1)
    from msprobe.pytorch import PrecisionDebugger

    config = Path(out, "config.json")
    config.write_text(json.dumps({"dump_path": f"{out}/dump", "rank": [], "step": [], **(mode.msprobe or {})}))
    config.chmod(0o640)
    debugger = PrecisionDebugger(config_path=str(config))
    os.dup2(nowhere, sys.stderr.fileno())

    def one_pass() -> None:
        debugger.start(workload.model)
        getattr(workload, mode.work)()
        debugger.stop()
        debugger.step()

    return one_pass


def _serve(pipe: Connection, folder: Path, name: str, precision: str, mode: Mode, threads: int) -> None:
    torch.set_num_threads(threads)
    workload = Workload(name, precision)
    workload.step()
    with tempfile.TemporaryDirectory() as out, contextlib.suppress(EOFError):
        one_pass = start(folder, workload, mode, out)
        try:
            one_pass()
            while True:
                pipe.send(seconds(one_pass))
                pipe.recv()
        except RuntimeError:  # as under autocast, in backward
            pipe.send(float("nan"))


class Peer:
    def __init__(self, folder: Path, workload: Workload, mode: Mode) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = (theirs, folder, workload.name, workload.precision, mode, torch.get_num_threads())
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()
        self._last = self._pipe.recv()

    def seconds(self) -> float:
        """NaN once msprobe has failed."""
        with contextlib.suppress(EOFError, OSError):
            self._pipe.send(None)
            self._last = self._pipe.recv()
        return self._last

    def __enter__(self) -> "Peer":
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.join()
