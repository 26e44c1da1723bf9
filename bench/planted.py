"""Plants a fault in a layer of a pretrained model, chosen at random, and asks for its line and its layer.

It downloads the models. Name some of them to run only those. Times are in plain forward and backward passes.
"""

import random
import re
import sys
import tempfile
import time
from collections.abc import Callable

import freebench
import torch
import transformers
from pretrained import MODELS, TEXTS, Loss, language_model

SUBJECTS = {
    "SmolLM2-135M": (
        lambda: language_model("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, TEXTS[1:]),
        r"model\.layers\.\d+\.(input|post_attention)_layernorm",
    ),
    "bert-base-uncased": (
        lambda: language_model("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM, TEXTS[1:]),
        r"bert\.encoder\.layer\.\d+\.(attention\.)?output\.LayerNorm",
    ),
    "resnet18": (MODELS["resnet18"], r"layer\d\.\d\.bn\d"),
}


def offset(x: torch.Tensor) -> torch.Tensor:
    size = 256 * x.detach().std()
    return (x + size) - size


def underflow(x: torch.Tensor) -> torch.Tensor:
    size = x.detach().float().std() * 2**24
    return ((x / size).half().float() * size).to(x.dtype)


def overflow(x: torch.Tensor) -> torch.Tensor:
    scaled = x * (300 / x.detach().std())
    return x * (scaled.half().square().to(x.dtype) + 1).rsqrt() * (scaled.square() + 1).sqrt()


FAULTS = (offset, underflow, overflow)
"""Each is the identity in exact arithmetic, and goes wrong in its last line."""


class Faulty(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, fault: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.inner, self.fault = inner, fault

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fault(self.inner(x))


def seconds_of(model: torch.nn.Module, loss: Loss) -> float:
    model.zero_grad()
    start = time.perf_counter()
    loss(model).backward()
    return time.perf_counter() - start


def watched(model: torch.nn.Module, loss: Loss, steps: int) -> tuple[freebench.Run, list[float]]:
    times = []
    with tempfile.TemporaryDirectory() as out, freebench.watch(model, out=out, quiet=True) as run:
        for _ in range(steps):
            times.append(seconds_of(model, loss))
            run.step()
    return run, times


def examine(name: str) -> None:
    torch.manual_seed(0)
    build, layers = SUBJECTS[name]
    model, loss = build()
    model = model.eval().bfloat16()
    plain = min(seconds_of(model, loss) for _ in range(3))
    run, times = watched(model, loss, 3)
    print(f"{name}: {run.summary().splitlines()[0]}; findings: {[(each.kind, each.module) for each in run.findings]}")
    print(f"  its steps take {', '.join(f'{each / plain:.0f}' for each in times)}")
    paths = [path for path, _ in model.named_modules() if re.fullmatch(layers, path)]
    named = 0
    for trial, path in enumerate(random.Random(0).sample(paths, 10)):
        inner, fault = model.get_submodule(path), FAULTS[trial % len(FAULTS)]
        model.set_submodule(path, Faulty(inner, fault))
        run, times = watched(model, loss, 1)
        model.set_submodule(path, inner)
        found = [(each.module, each.line) for each in run.findings]
        is_named = found[:1] == [(path, fault.__code__.co_firstlineno + 2)]
        named += is_named
        print(f"  {fault.__name__} in {path} takes {times[0] / plain:.0f}", "" if is_named else run.summary())
    print(f"  named {named} of 10")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or SUBJECTS:
        examine(chosen)
