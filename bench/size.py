"""What the shadow costs in memory and time as a job grows, each in a fresh process."""

import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import freebench
import torch
from memory import status
from workloads import Workload, seconds

SIZES = ({"layers": 2, "length": 64}, {"layers": 2, "length": 640}, {"layers": 20, "length": 64})
Cost = tuple[int, float, Any]


def cost(sizes: dict[str, int], precision: str, options: dict[str, Any] | None) -> Cost:
    """The peak of four steps, with the first one's floor; the time of the last three; and the run's own figures."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as out:
        with freebench.watch(out=out, quiet=True):  # so that the code is paged in
            Workload("llama-64").step()
        base = status("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")
        workload = Workload("llama-512", precision, sizes)
        with (
            nullcontext() if options is None else freebench.watch(workload.model, out=out, quiet=True, **options) as run
        ):
            times = [seconds(workload.step) for _ in range(4)]
    return status("VmHWM") - base, statistics.median(times[1:]), run and run.memory


def fresh(*arguments: Any) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(cost, *arguments).result()


def main() -> None:
    for sizes in SIZES:
        (peak, plain, _), (_, wide, _) = fresh(sizes, "float32", None), fresh(sizes, "float64", None)
        print(f"{sizes}: plain {peak / 1e6:.0f} MB", flush=True)
        for name, limit in (("plenty", "16GB"), ("default", None), ("a quarter", peak // 4)):
            memory, time, used = fresh(sizes, "float32", {"twin_memory": limit})
            print(
                f"  {name:9}  memory {memory / peak:.2f}  time {time / (plain + wide):.2f} of plain + float64  "
                f"({used.on_host / 1e6:.0f} MB in memory, {used.on_disk / 1e6:.0f} MB in files)",
                flush=True,
            )


if __name__ == "__main__":
    main()
