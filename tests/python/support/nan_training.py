"""A training with one bad step among many."""

import math

import freebench
import numpy
import torch
from helpers import line_of
from torch import nn

STEPS, BAD = 300, 217


class Net(nn.Module):
    """`knob` is 1 in a sound step."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x, knob):
        h = self.first(x)  # data
        h = h + torch.log(knob[0] * (h * h + 1))  # forward nan
        h = h * torch.exp(1 / knob[1] + h.tanh())  # forward inf
        h = h.tanh() + torch.sqrt(knob[2] * (h * h + 1))  # backward
        return self.last(nn.functional.dropout(h, 0.1))


KNOBS = {"forward nan": [-1, 1, 1], "forward inf": [1, 1e-3, 1], "backward": [1, 1, 0]}


def train(fault=None, count=STEPS, bad=BAD, compiles=False, device="cpu", **options):
    torch.manual_seed(0)
    model, data = Net().to(device), numpy.random.default_rng(0)
    optimizer, run_model = torch.optim.Adam(model.parameters()), torch.compile(model) if compiles else model
    with freebench.watch(model, **{"catch_nan": True, **options}) as run:
        for step in range(count):
            now = fault if step == bad else None
            x = data.standard_normal((32, 8), numpy.float32)
            x[3, 2] = {"data": math.nan, "infinite data": -math.inf}.get(now, 0)
            knob = torch.tensor(KNOBS.get(now, [1, 1, 1.0]), dtype=torch.float32).to(device)
            labels = torch.from_numpy(data.integers(4, size=32)).to(device)
            optimizer.zero_grad()
            nn.functional.cross_entropy(run_model(torch.from_numpy(x).to(device), knob), labels).backward()
            optimizer.param_groups[0]["eps"] = math.nan if now == "optimizer" else 1e-8
            optimizer.step()  # optimizer
    return run, model


def place_of(fault):
    return (
        line_of(train, "# optimizer") if fault == "optimizer" else line_of(Net, f"# {fault.replace('infinite ', '')}")
    )
