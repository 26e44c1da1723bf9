"""A checked compiled step against a compiled and a checked eager one, and a compiled step that a budget leaves out."""

import statistics
import sys
import tempfile

import freebench
import torch
from workloads import Workload, seconds

ROUNDS = 12


def main(name: str) -> None:
    torch.set_num_threads(1)
    plain, eager, compiled = (Workload(name) for _ in range(3))
    plain.model.compile()
    compiled.model.compile()

    def medians(*watched: Workload, **options: str) -> list[float]:
        """The plain step's time comes first."""
        times = []
        with tempfile.TemporaryDirectory() as out, freebench.watch(out=out, quiet=True, **options) as run:
            run._step_hooks.close()  # the plain steps must end none of the run's
            for _ in range(3 + ROUNDS):
                with run._paused():
                    times.append([seconds(plain.step)])
                times[-1] += [seconds(lambda each=each: (each.step(), run.step())) for each in watched]
        return [statistics.median(each) for each in zip(*times[3:], strict=True)]

    alone, checked_eager, checked = medians(eager, compiled)
    print(f"{name}: a checked compiled step takes {checked / (alone + checked_eager):.2f} of compiled + checked eager")
    alone, left_out = medians(compiled, budget="1%")
    print(f"{name}: one that a budget leaves out takes {left_out / alone:.2f} of a compiled one")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or ("llama-64", "llama-512"):
        main(chosen)
