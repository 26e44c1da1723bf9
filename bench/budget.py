"""200 steps under budget="5%", each beside a plain step. From step 50 on, one norm overflows in float16."""

import sys
import tempfile

import freebench
import torch
from workloads import Workload, seconds

STEPS, FIRST_FAULTY = 200, 50


class Fault:
    """It leaves the loss finite, so only sampling can find it."""

    def __init__(self, workload: Workload) -> None:
        self.is_on = False
        workload.model.model.layers[1].post_attention_layernorm.register_forward_hook(self._normalise)

    def _normalise(self, _module: torch.nn.Module, _inputs: object, x: torch.Tensor) -> torch.Tensor:
        scale = 100 if self.is_on else 1
        power = (scale * x).half().square().mean(-1, keepdim=True).detach()
        return scale * x * power.float().rsqrt()


def main(name: str) -> None:
    torch.set_num_threads(1)
    plain, watched = Workload(name), Workload(name)
    faults = [Fault(plain), Fault(watched)]
    for _ in range(3):
        plain.step()
        watched.step()
    times = []
    with tempfile.TemporaryDirectory() as out, freebench.watch(watched.model, budget="5%", out=out, quiet=True) as run:
        run._step_hooks.close()  # the plain steps must end none of the run's
        for step in range(STEPS):
            for fault in faults:
                fault.is_on = step >= FIRST_FAULTY
            with run._paused():
                plain_time = seconds(plain.step)
            times.append((seconds(lambda: (watched.step(), run.step())), plain_time))
    ours, theirs = map(sum, zip(*times, strict=True))
    found = [(finding.kind, finding.step) for finding in run.findings]
    print(f"{name}: {ours / theirs:.3f} times the plain steps; found {found}")

    print(run.summary().partition("  checked")[2].splitlines()[1])


if __name__ == "__main__":
    for chosen in sys.argv[1:] or ("llama-64", "llama-512"):
        main(chosen)
