"""The fault cases on an accelerator, and what a checked step costs there: on the simulated one, in launches."""

import argparse
import contextlib
import importlib
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import freebench
import torch
from workloads import llama

CASES = Path(__file__).resolve().parent / "cases"
STEPS = 6
"""The first are left out: they wait at each call."""


def score_faults(device: str) -> bool:
    sys.path.insert(0, str(CASES))
    faults, totals = importlib.import_module("scoring.faults"), {}
    for name, where in {"cpu": (), device: (device,), f"{device}, in a later step": (device, 1)}.items():
        scores = [faults.marks_on(path, *where) for path in sorted(CASES.glob("faults/everyday/*.py"))]
        totals[name] = {mark: sum(each[mark] for each in scores) for mark in scores[0]}
        print(f"{name}: of {len(scores)}, {totals[name]}")
    return all(each["false"] == 0 and each["found"] >= totals["cpu"]["found"] - 1 for each in totals.values())


def cost_of_step(device: str, sizes: tuple[int, ...], is_autocast: bool, options: dict | None) -> dict[str, float]:
    torch.manual_seed(0)
    model, batch = llama(*sizes)
    batch, optimizer = (
        {key: each.to(device) for key, each in batch.items()},
        torch.optim.AdamW(model.to(device).parameters()),
    )
    simulated, steps = sys.modules.get("simulated"), []
    with (
        tempfile.TemporaryDirectory() as out,
        contextlib.nullcontext() if options is None else freebench.watch(model, out=out, quiet=True, **options),
    ):
        for _ in range(3 if simulated else STEPS):
            if not simulated:
                torch.accelerator.reset_peak_memory_stats()
            start = time.perf_counter()
            with simulated.counting() if simulated else contextlib.nullcontext() as counts:
                with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=is_autocast):
                    loss = model(**batch).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            if simulated:
                steps.append({"launches": counts["launches"]})
            else:
                torch.accelerator.synchronize()
                steps.append({"time": time.perf_counter() - start, "memory": torch.accelerator.max_memory_allocated()})
    return {key: statistics.median(each[key] for each in steps[2:]) for key in steps[0]}


def print_costs(device: str) -> None:
    is_simulated = device.startswith("sim")
    runs = [(device, (64, 2, 32)), (device, (512, 2, 128))]
    runs += [("sim:2", (64, 2, 32))] if is_simulated else [(device, (2048, 4, 1024))]  # that one has the fused kernel
    for where, sizes in runs:
        for is_autocast in (False, True):
            plain = cost_of_step(where, sizes, is_autocast, None)
            for name, options in {"shadow": {}, "catch_nan": {"catch_nan": True}}.items():
                ratios = (
                    f"{key} {each / plain[key]:.2f}"
                    for key, each in cost_of_step(where, sizes, is_autocast, options).items()
                )
                precision = "autocast" if is_autocast else "float32"
                print(f"{where}, hidden {sizes[0]}, {precision}, {name}: {', '.join(ratios)}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["faults", "costs"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--import", dest="imports", action="append", default=[], help="a module that adds the device")
    chosen = parser.parse_args()
    for name in chosen.imports:
        importlib.import_module(name)
    warnings.simplefilter("ignore")
    if chosen.what == "faults":
        return 0 if score_faults(chosen.device) else 1
    print_costs(chosen.device)
    return 0


if __name__ == "__main__":
    sys.exit(main())
