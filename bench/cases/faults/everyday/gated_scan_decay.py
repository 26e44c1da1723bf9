"""A gated recurrence in parallel form divides by the cumulative decay, whose inverse overflows late in the sequence."""

import torch

KIND = "overflow"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(101)
    return -0.4 - torch.rand(160, 8, generator=g), torch.randn(160, 8, generator=g)


def faulty(log_gate, x):
    decay = log_gate.cumsum(0)
    undo = (-decay).exp()  # culprit
    return decay.exp() * (x * undo).cumsum(0)


def healthy(log_gate, x):
    state, states = torch.zeros_like(x[0]), []
    for gate, value in zip(log_gate.exp(), x, strict=True):
        state = gate * state + value
        states.append(state)
    return torch.stack(states)
