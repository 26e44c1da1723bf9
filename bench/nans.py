"""What catch_nan costs beside detect_anomaly and msprobe's overflow_check, and whether it grows over 10,000 steps."""

import argparse
import statistics
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path

import freebench
import torch
from modes import MODES, watching
from peer import Peer
from workloads import Workload, seconds


def times(name: str, rounds: int, msprobe: Path | None) -> None:
    """The modes take turns on one model, and each figure is the median of the rounds' ratios."""
    workload, ratios = Workload(name), {}
    for _ in range(3):
        workload.step()
    with ExitStack() as stack:
        run = stack.enter_context(watching(workload, MODES["catch_nan"]))
        run._step_hooks.close()
        for _ in range(rounds):
            seconds(lambda: (workload.step(), run.step()))
            ours = seconds(lambda: (workload.step(), run.step()), 3)
            with run._paused():
                plain = seconds(workload.step, 3)
            ratios.setdefault("catch_nan", []).append(ours / plain)
        with run._paused(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            peer = stack.enter_context(Peer(msprobe, workload, MODES["catch_nan"])) if msprobe else None
            for _ in range(5):
                plain = seconds(workload.step, 3)
                with torch.autograd.detect_anomaly():
                    ratios.setdefault("detect_anomaly", []).append(seconds(workload.step) / plain)
                if peer:
                    ratios.setdefault("msprobe", []).append(peer.seconds() / plain)
    figures = ", ".join(f"{mode} {statistics.median(each):.3f}" for mode, each in ratios.items())
    print(f"{name}, {torch.get_num_threads()} threads: {figures}", flush=True)


def growth() -> None:
    workload = Workload("llama-64", sizes={"layers": 1, "length": 8})
    with tempfile.TemporaryDirectory() as out, freebench.watch(workload.model, catch_nan=True, out=out, quiet=True):
        for step in range(1, 10_001):
            workload.step()
            if step in (1000, 5000, 10_000):
                resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4 / 1024
                size = sum(each.stat().st_size for each in Path(out).rglob("*.*"))
                print(f"step {step}: {resident:.1f} MiB resident, {size} bytes in out", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--msprobe", type=Path)
    folder = parser.parse_args().msprobe
    for threads in (1, 2):
        torch.set_num_threads(threads)
        times("llama-64", 60, folder)
        times("llama-512", 15, folder)
    torch.set_num_threads(1)
    growth()
