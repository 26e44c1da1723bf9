"""Whole passes, timed in turn: plain, under freebench, and under msprobe. Prints the medians of their ratios."""

import argparse
import statistics
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import freebench
import torch
from modes import MODES, Mode, watching
from peer import Peer
from workloads import MODELS, PRECISIONS, Workload, seconds

SECONDS_PER_ROUND = 0.02
LEAST_ROUNDS = 3


def in_turn(timers: dict[str, Callable[[], float]], duration: float) -> list[dict[str, float]]:
    rounds: list[dict[str, float]] = []
    while len(rounds) < LEAST_ROUNDS or sum(sum(each.values()) for each in rounds) < duration:
        order = list(timers)[:: -1 if len(rounds) % 2 else 1]  # so that none always follows the same other
        rounds.append({name: timers[name]() for name in order})
    return rounds


def compare(workload: Workload, mode: Mode, duration: float, msprobe: Path | None) -> str:
    work = getattr(workload, mode.work)
    repeats = max(1, round(SECONDS_PER_ROUND / seconds(work)))
    with ExitStack() as stack:
        run = stack.enter_context(watching(workload, mode))

        def unwatched(other: Callable[[], object]) -> float:
            with run._paused():
                return seconds(other, repeats)

        def watched() -> float:
            return seconds(lambda: (work(), run.step()), repeats)

        run._step_hooks.close()  # the plain steps must end none of the run's
        timers = {"plain": lambda: unwatched(work), "watched": watched}
        if not mode.options:
            wide = Workload(workload.name, "float64")
            wide.step()
            timers["wide"] = lambda: unwatched(wide.step)
        for _ in range(4):  # the shadow's probes thin out after their first calls
            watched()
        rounds = in_turn(timers, duration / repeats * (1 + len(timers)) / 3)
        if msprobe and mode.msprobe:  # in rounds of its own, which are too slow to have many of
            peer = stack.enter_context(Peer(msprobe, workload, mode))
            beside = in_turn({"plain": timers["plain"], "msprobe": peer.seconds}, 0)

    def median(of: Callable[[dict[str, float]], float]) -> float:
        return statistics.median(map(of, rounds))

    plain, ours = median(lambda each: each["plain"]), median(lambda each: each["watched"] / each["plain"])
    text = f"{mode.name:22} plain {1e3 * plain:7.1f} ms  freebench {ours:5.3f}"
    if "wide" in timers:
        text += f"  ({median(lambda each: each['watched'] / (each['plain'] + each['wide'])):.2f} of plain + float64)"
    if msprobe and mode.msprobe:
        theirs = statistics.median(each["msprobe"] / each["plain"] for each in beside)
        text += f"  msprobe {theirs:6.2f}  (adds {(theirs - 1) / (ours - 1):.1f} times as much)"
    return text + "".join(f"  FAILED: {reason}" for reason in run.coverage.failed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS, choices=PRECISIONS)
    parser.add_argument("--threads", nargs="+", default=[1, 2], type=int)
    parser.add_argument("--modes", nargs="+", default=list(MODES), choices=MODES)
    parser.add_argument("--seconds", default=4, type=float, help="about how long each row is timed")
    parser.add_argument("--msprobe", type=Path, help="the folder in which mindstudio-probe 8 is installed")
    chosen = parser.parse_args()
    warnings.simplefilter("ignore", freebench.FreebenchWarning)
    for name in chosen.models:
        for precision in chosen.precisions:
            workload = Workload(name, precision)
            for threads in chosen.threads:
                torch.set_num_threads(threads)
                workload.step()
                print(f"{name}, {precision}, {threads} thread(s)")
                for mode in chosen.modes:
                    print(" ", compare(workload, MODES[mode], chosen.seconds, chosen.msprobe), flush=True)


if __name__ == "__main__":
    main()
