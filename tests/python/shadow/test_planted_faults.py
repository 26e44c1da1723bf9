"""One fault in one layer of a 12-layer transformer must be the first finding, with its module and line."""

import freebench
import pytest
import torch
from helpers import line_of
from planted import FAULTY, LENGTH, WIDTH, Norm, Rotary, Transformer


def train(model, autocast):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    with freebench.watch(model) as run:
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = model(torch.randint(100, (1, LENGTH + 1)))
            loss.backward()
            optimizer.step()  # bfloat16 weight update
            optimizer.zero_grad()
    return run


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("fault", "module", "kind", "source", "offset"),
    [
        ("float16 RMSNorm", "norm", "overflow", Norm, 400 * (torch.arange(WIDTH) == 3)),
        ("bfloat16 rotary positions", "rotary", "rounding", Rotary, 0),
        ("one-pass variance", "norm", "cancellation", Norm, 2000),
        ("bfloat16 weight update", "up", "absorption", train, 0),
    ],
)
def test_the_planted_fault_comes_first(fault, module, kind, source, offset, autocast):
    model = Transformer(offset)
    assert train(model, autocast).findings == []

    planted = getattr(model.layers[FAULTY], module)
    planted.fault = fault
    if module == "rotary":  # positions matter only where attention is sharp
        model.layers[FAULTY].qkv.weight.data[: 2 * WIDTH] *= 4
    if fault == "bfloat16 weight update":
        planted.bfloat16()
    run = train(model, autocast)
    first = run.findings[0]

    assert (first.kind, first.module, first.line) == (kind, f"layers.{FAULTY}.{module}", line_of(source, f"# {fault}"))
