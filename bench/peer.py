"""msprobe, in a process of its own: it wraps torch's functions for good, which would slow the plain pass."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
from modes import MODES, Mode
from workloads import Workload, seconds


def debugger(folder: Path, config: Path) -> Any:
    """msprobe's. From here on, this process prints nothing."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, sys.stdout.fileno())
    sys.path.append(str(folder))
    # What it needs to run on a current stack, and in one process.
    numpy.unicode_ = numpy.str_
    if not hasattr(torch.jit, "script"):
        torch.jit.script = torch.jit._script.script
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", init_method=f"file://{config}.group", rank=0, world_size=1)
    from msprobe.pytorch import PrecisionDebugger

    config.chmod(0o640)
    made = PrecisionDebugger(config_path=str(config))
    os.dup2(nowhere, sys.stderr.fileno())
    return made


def start(folder: Path, workload: Workload, mode: Mode, out: str) -> Callable[[], None]:
    """Returns one pass under msprobe."""
    config = Path(out, "config.json")
    config.write_text(json.dumps({"dump_path": f"{out}/dump", "rank": [], "step": [], **(mode.msprobe or {})}))
    watcher = debugger(folder, config)

    def one_pass() -> None:
        watcher.start(workload.model)
        getattr(workload, mode.work)()
        watcher.stop()
        watcher.step()

    return one_pass


class Peer:
    """It is started as a script: msprobe reads the source of every frame at every call, and a frame of
    multiprocessing's, which has none, would make it several times slower than it is.
    """

    def __init__(self, folder: Path, workload: Workload, mode: Mode) -> None:
        arguments = (folder, workload.name, workload.precision, mode.name, torch.get_num_threads())
        command = [sys.executable, __file__, *map(str, arguments)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.seconds()

    def seconds(self) -> float:
        """NaN once msprobe has failed."""
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(b"\n")
            return float(self._process.stdout.readline())
        return float("nan")

    def __enter__(self) -> "Peer":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


def _serve(folder: str, name: str, precision: str, mode: str, threads: str) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    torch.set_num_threads(int(threads))
    workload = Workload(name, precision)
    workload.step()
    with tempfile.TemporaryDirectory() as out:
        one_pass = start(Path(folder), workload, MODES[mode], out)
        for _ in sys.stdin:
            print(seconds(one_pass), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
