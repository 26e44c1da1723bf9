"""Sets the forecast from 16 early steps against what each precision costs a small ResNet in a whole run.

Usage: harm.py [PLOT.svg]. The plot needs matplotlib. Other seeds' runs show how far apart two sound runs end.
"""

import contextlib
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import freebench
import torch
import torchao.optim
from torch import nn
from torch.nn import functional

STEPS, CHECKED, WIDTH, CLASSES = 400, "10-25", 24, 10
HARMLESS, HARMFUL = 3, 8  # times the gap between two seeds
DICE = torch.Generator()
PATTERNS = torch.randn(CLASSES, 4, 1, 3, 6, 6, generator=DICE.manual_seed(0))


@torch.library.custom_op("bench::coarsen", mutates_args=())
def coarsen(x: torch.Tensor, levels: int, how: str) -> torch.Tensor:
    unit = x.abs().max() / levels
    added = {"nearest": 0.5, "down": 0, "random": torch.rand(x.shape, generator=DICE)}[how]
    return (x / unit + added).floor() * unit


freebench.register_reference("bench::coarsen", lambda x, *_: x.clone())


def batch(chance: torch.Generator, size: int = 32) -> tuple[torch.Tensor, torch.Tensor]:
    """One of four noisy patterns for each class."""
    labels, variants = (torch.randint(count, (size,), generator=chance) for count in (CLASSES, 4))
    return 0.4 * PATTERNS[labels, variants, 0] + torch.randn(size, 3, 6, 6, generator=chance), labels


class ResNet(nn.Module):
    def __init__(self, gradients: tuple[int, str] | None) -> None:
        super().__init__()
        self.gradients = gradients
        self.stem, self.head = nn.Conv2d(3, WIDTH, 3, stride=2, padding=1), nn.Linear(9 * WIDTH, CLASSES)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.GroupNorm(4, WIDTH), nn.Conv2d(WIDTH, 64, 3, padding=1), nn.GELU(), nn.Conv2d(64, WIDTH, 1)
            )
            for _ in range(2)
        )

    def hooked(self, x: torch.Tensor) -> torch.Tensor:
        if self.gradients and x.requires_grad:
            x.register_hook(lambda gradient: coarsen(gradient, *self.gradients))
        return x

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.hooked(self.stem(images.to(self.stem.weight.dtype)))
        for block in self.blocks:
            x = x + self.hooked(block(x))
        return functional.cross_entropy(self.hooked(self.head(x.flatten(1))).float(), labels)


@dataclass(frozen=True)
class Mode:
    rate: float = 1e-3
    dtype: torch.dtype = torch.float32
    autocast: bool = False
    gradients: tuple[int, str] | None = None
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW


MODES = {
    "autocast": Mode(autocast=True),
    "bfloat16": Mode(dtype=torch.bfloat16, rate=3e-3),
    "bfloat16, small rate": Mode(dtype=torch.bfloat16, rate=1e-4),
    "the same, stochastic": Mode(
        dtype=torch.bfloat16, rate=1e-4, optimizer=partial(torchao.optim._AdamW, bf16_stochastic_round=True)
    ),
    "8-bit AdamW": Mode(optimizer=torchao.optim.AdamW8bit),
    "int8 to nearest": Mode(gradients=(127, "nearest")),
    "int5 at random": Mode(gradients=(15, "random")),
    "int6 downwards": Mode(gradients=(31, "down")),
    "int4 downwards": Mode(gradients=(7, "down")),
    "int2 to nearest": Mode(gradients=(1, "nearest")),
}


def train(
    mode: Mode, seed: int = 0, is_watched: bool = False, prepare: Callable[..., None] | None = None
) -> tuple[float, Any]:
    torch.manual_seed(seed)
    DICE.manual_seed(seed)
    model, data = ResNet(mode.gradients).to(mode.dtype), torch.Generator().manual_seed(1)
    optimizer = mode.optimizer(model.parameters(), mode.rate, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 * (1 - step / STEPS)))
    if prepare:
        prepare(model, optimizer)
    with contextlib.ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryDirectory())
        run = stack.enter_context(freebench.watch(model, steps=CHECKED, out=out, quiet=True)) if is_watched else None
        for _ in range(STEPS):
            with torch.autocast("cpu", torch.bfloat16, enabled=mode.autocast):
                loss = model(*batch(data))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    with torch.no_grad():
        return float(model.float()(*batch(torch.Generator().manual_seed(9), 8192))), run and run.harm


def plot(rows: Iterable[tuple[str, float, float]], file: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 4.5), layout="constrained")
    axes.set_xscale("symlog", linthresh=0.1)
    axes.set_yscale("symlog", linthresh=HARMLESS)
    axes.axvline(1, color="grey")
    axes.axhspan(HARMLESS, HARMFUL, color="grey", alpha=0.15)
    for name, cost, gaps in rows:
        axes.scatter(cost, gaps, label=name)
    axes.set(xlabel="forecast: harm.cost (harmful from 1)", ylabel="final loss over float32's, in gaps between seeds")
    figure.legend(loc="outside right upper")
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def main() -> None:
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")  # torchao compiles its optimizers
    plain = {rate: [train(Mode(rate), seed)[0] for seed in range(4)] for rate in {each.rate for each in MODES.values()}}
    rows, right = [], 0
    for name, mode in MODES.items():
        loss, harm = train(mode, is_watched=True)
        gap = statistics.mean(abs(a - b) for i, a in enumerate(plain[mode.rate]) for b in plain[mode.rate][:i])
        gaps = (loss - plain[mode.rate][0]) / gap
        truth = "harmless" if gaps < HARMLESS else "harmful" if gaps > HARMFUL else "between"
        right += truth == harm.verdict
        rows.append((name, harm.cost, gaps))
        print(
            f"{name:21} {gaps:+6.1f} gaps of {gap:.3f}, {truth:8}  forecast {harm.verdict:8}  noise {harm.noise:6.1%}  "
            f"bias {harm.bias:6.1%}  lost {harm.lost_update:5.1%}",
            flush=True,
        )
    print(f"{right} of {len(MODES)} right")
    for file in sys.argv[1:]:
        plot(rows, file)


if __name__ == "__main__":
    main()
