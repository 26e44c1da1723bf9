import csv
import statistics
from pathlib import Path

import freebench
import pytest
import torch
from helpers import overflowing, read_report
from torch import nn


def table(name):
    return list(csv.DictReader(Path("freebench-out", name).read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("layer", ["shadow", "improve_precision"])
def test_every_operator_has_statistics_that_agree_with_float64(layer):
    inputs = [(torch.randn(512) * (1 + n / 30)).half() for n in range(40)]
    with freebench.watch(perturb=layer):
        for x in inputs:
            x.exp()
        (inputs[0] * 1e-5, inputs[0].float().exp())

    rows = {(row["api"], row["dtype"]): row for row in read_report()["apis"]}
    row, exact = rows["aten.exp", "float16"], [x.double().exp() for x in inputs]
    gaps = [x.exp() - true for x, true in zip(inputs, exact, strict=True)]
    errors = [float(gap.norm() / true.norm()) for gap, true in zip(gaps, exact, strict=True)]
    bias = statistics.mean(float(gap @ true / (true @ true)) for gap, true in zip(gaps, exact, strict=True))
    assert (row["calls"], row["checked"], row["flagged"], row["layer"]) == (41, 40, 0, layer)
    assert row["median_error"] == pytest.approx(statistics.median(errors), rel=0.1)
    assert row["p99_error"] == pytest.approx(max(errors), rel=0.1)
    assert row["worst_error"] == pytest.approx(max(errors), rel=1e-3)
    assert row["amplification"] == pytest.approx(max(errors) / 2**-12, rel=1e-3)
    assert row["bias"] == pytest.approx(bias, abs=1e-7)
    assert row["overflow"] == pytest.approx(float(torch.cat(exact).max()) / 65504, rel=1e-3)
    assert rows["aten.mul", "float16"]["underflow"] == 1
    assert {float(each["worst_error"]) for each in table("apis.csv")} == {each["worst_error"] for each in rows.values()}


def test_modules_and_steps_have_totals_and_an_odd_name_stays_text():
    model = nn.ModuleDict({"=cmd()": nn.Tanh(), "last": nn.Tanh()})
    with freebench.watch(model) as run:
        for _ in range(300):
            model["last"](model["=cmd()"](overflowing()))
            run.step()
    assert [(row["module"], row["checked"]) for row in table("modules.csv") if row["module"]] == [
        ("'=cmd()", "300"),
        ("last", "300"),
    ]
    assert len(table("steps.csv")) <= 65
    assert sum(int(row["checked"]) for row in table("steps.csv")) == run.coverage.checked


def test_a_sweep_gives_each_layers_stability_and_repeats():
    freebench.register_layer("jitter", lambda x: x * (1 + torch.randn_like(x) / 100))

    def sweep():
        torch.manual_seed(1)
        x = overflowing().requires_grad_()
        with freebench.watch(perturb=["improve_precision", "bit_noise", "jitter"], ops="square") as run:
            x.square().sum().backward()
        return run, read_report()["apis"]

    run, rows = sweep()
    assert [(row["stage"], row["layer"], row["flagged"]) for row in rows] == [
        (stage, layer, int((stage, layer) == ("forward", "improve_precision")))
        for stage in ("backward", "forward")
        for layer in ("bit_noise", "improve_precision", "jitter")
    ]
    assert [finding.layer for finding in run.findings] == ["improve_precision"]
    assert sweep()[1] == rows


@pytest.mark.parametrize(
    "options", [{"perturb": "shadow,no_change"}, {"perturb": "to_cpu,no_change", "handler": "fix"}]
)
def test_a_sweep_only_checks_with_layers(options):
    with pytest.raises(ValueError, match="is a sweep"):
        freebench.watch(**options)
