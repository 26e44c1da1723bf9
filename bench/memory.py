"""The peak memory of a pass, each in a fresh process, and its ratio to the plain pass's."""

import argparse
import contextlib
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import peer
import torch
from modes import MODES, watching
from workloads import MODELS, Workload


def status(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def peak(name: str, precision: str, work: str, mode: str | None = None, msprobe: Path | None = None) -> int:
    """Above what the process holds when it has no model. Code that was paged in does not count."""
    torch.set_num_threads(1)
    Workload("llama-64").step()
    base = status("RssAnon")
    workload = Workload(name, precision)
    one_pass = getattr(workload, work)
    one_pass()
    with contextlib.ExitStack() as stack:
        if mode and msprobe:
            before = status("RssAnon")
            one_pass = peer.start(msprobe, workload, MODES[mode], stack.enter_context(tempfile.TemporaryDirectory()))
            base += status("RssAnon") - before
        elif mode:
            stack.enter_context(watching(workload, MODES[mode]))
        Path("/proc/self/clear_refs").write_text("5")
        for _ in range(2):
            one_pass()
        return status("VmHWM") - status("RssFile") - base


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS)[1:], choices=MODELS)
    parser.add_argument("--msprobe", type=Path, help="the folder in which mindstudio-probe 8 is installed")
    chosen = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "16384"  # so that a freed tensor leaves the process at once

    def fresh(*arguments: object) -> int:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(peak, *arguments).result()

    for name in chosen.models:
        plain = {work: fresh(name, "float32", work) for work in ("forward", "step")}
        for mode in (MODES[each] for each in ("add_noise", "vjp", "shadow")):
            ours = fresh(name, "float32", mode.work, mode.name)
            text = f"{name:11} {mode.name:10} plain {plain[mode.work] / 2**20:5.0f} MiB"
            text += f"  freebench {ours / plain[mode.work]:.2f}"
            if not mode.options:
                text += f"  ({ours / (plain['step'] + fresh(name, 'float64', 'step')):.2f} of plain + float64)"
            if chosen.msprobe and mode.msprobe:
                text += (
                    f"  msprobe {fresh(name, 'float32', mode.work, mode.name, chosen.msprobe) / plain[mode.work]:.2f}"
                )
            print(text, flush=True)


if __name__ == "__main__":
    main()
