import inspect
import json
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).parents[3]
EVERYDAY_FAULTS = sorted(ROOT.glob("bench/cases/faults/everyday/*.py"))
LAYERS = ["shadow", "add_noise", "bit_noise", "change_value", "improve_precision", "no_change", "to_cpu"]


def line_of(source, mark="# culprit"):
    """The number of the marked line in a function, class or module."""
    lines, first = inspect.getsourcelines(source)
    return max(first, 1) + next(index for index, line in enumerate(lines) if line.rstrip().endswith(mark))


def same_bits(a, b):
    as_bytes = [tensor.detach().contiguous().flatten().view(torch.uint8) for tensor in (a, b)]
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*as_bytes)


def assert_same_bits(these, those):
    assert these.keys() == those.keys()
    assert [name for name in these if not same_bits(these[name], those[name])] == []


def overflowing():
    """A float16 tensor whose square overflows."""
    return torch.tensor([1.0, 300.0], dtype=torch.float16)


def read_report(folder="freebench-out"):
    return json.loads(Path(folder, "report.json").read_text())


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )


def torchrun(ranks, *arguments, env=None, timeout=900, **options):
    """With gloo on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        launch = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    environment = (env or os.environ) | {"GLOO_SOCKET_IFNAME": "lo"}
    return python("-m", "torch.distributed.run", *launch, *arguments, env=environment, timeout=timeout, **options)


def _as_main(arguments, environment, folder):
    for descriptor in (1, 2):
        os.dup2(os.open(folder / str(descriptor), os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    sys.path.insert(0, os.getcwd())
    runpy.run_module("freebench", run_name="__main__", alter_sys=True)


def command(*arguments, env=None, timeout=600):
    """`python -m freebench`, forked from a process that has imported torch, since that is most of its time.

    With `env`, which is read at import, it starts anew. The program under `run` always does."""
    if env:
        return python("-m", "freebench", *arguments, env=env, timeout=timeout)
    warm = multiprocessing.get_context("forkserver")
    warm.set_forkserver_preload(["freebench._cli.commands"])
    with tempfile.TemporaryDirectory() as scratch:
        process = warm.Process(target=_as_main, args=([*map(str, arguments)], dict(os.environ), Path(scratch)))
        process.start()
        process.join(timeout)
        if process.is_alive():
            process.kill()
            raise subprocess.TimeoutExpired(arguments, timeout)
        streams = [Path(scratch, each).read_text() for each in "12"]
    return subprocess.CompletedProcess(arguments, process.exitcode, *streams)


def scalars_in(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: {each.step: each.value for each in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
