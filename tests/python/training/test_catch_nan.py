"""catch_nan: one bad step among many, against the line and the step at which it was planted."""

import functools
import json
import math
import re
import warnings
from pathlib import Path

import freebench
import models
import nan_training
import numpy
import pytest
import safetensors.torch
import torch
from freebench._cli import main
from helpers import assert_same_bits, line_of, read_report
from nan_training import BAD, KNOBS, Net, place_of, train
from torch import nn


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("fault", [*KNOBS, "optimizer", "data", "infinite data"])
def test_one_bad_step_of_300_is_named_at_its_line(fault, compiles, compiler):
    (finding,) = train(fault, compiles=compiles)[0].findings
    assert (finding.file, finding.line, finding.step) == (nan_training.__file__, place_of(fault), BAD)
    assert finding.stage == ("backward" if fault == "backward" else "forward")
    assert ("came in with the batch" in finding.evidence) == ("data" in fault)
    assert (finding.kind == "overflow") == (fault == "forward inf")
    assert "weight" in finding.reached


@pytest.mark.parametrize(
    "options", [{"steps": 0}, {"steps": [3, 5]}, {"steps": 4}, {"budget": "1%"}, {"modules": "last"}]
)
@pytest.mark.parametrize("fault", ["forward nan", "backward", "data"])
def test_it_covers_what_is_not_checked_and_nothing_is_said_twice(fault, options):
    run, _ = train(fault, 8, 4, **options)
    assert [(each.line, each.step) for each in run.findings] == [(place_of(fault), 4)]
    assert run.findings[0].batch
    assert run.coverage.checked > 0


@pytest.mark.parametrize("fault", ["forward nan", "forward inf", "optimizer"])
def test_a_budget_that_cannot_pay_for_it_blames_no_line(fault):
    run, _ = train(fault, 40, 20, catch_nan=False, budget="0.00001%")
    assert [(each.file, each.line, each.step) for each in run.findings] == [("", 0, 22 if fault == "optimizer" else 21)]
    assert "at an unknown line: nan" in run.summary()


def test_a_budget_that_can_turns_it_on():
    run, _ = train("backward", 60, 41, catch_nan=False, budget="1000%")
    assert [(each.line, each.step) for each in run.findings] == [(place_of("backward"), 41)]


@pytest.mark.parametrize("precision", models.PRECISIONS)
@pytest.mark.parametrize("make", [models.llama, models.gpt2, models.resnet, models.vit, models.Lstm, models.UNet])
def test_a_healthy_model_is_quiet_and_unchanged(make, precision, monkeypatch):
    if make is models.Lstm and precision != "float32":  # oneDNN has no 16-bit LSTM on most CPUs
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    run, state = models.train(make, precision, 4, functools.partial(freebench.watch, stop_on_nan=True))
    assert_same_bits(state, models.train(make, precision, 4)[1])
    coverage = run.coverage
    assert (run.findings, run.accuracy, coverage.failed) == ([], [], {})
    assert coverage.seen - sum(coverage.skipped.values()) == coverage.checked == coverage.scanned > 0


def attend(scores, mask):
    masked = scores.masked_fill(mask, -math.inf)  # mask
    return masked.softmax(-1)  # softmax


def test_masks_and_unwritten_memory_are_quiet_and_a_row_without_a_position_is_not():
    weight, causal = torch.randn(6, 6, requires_grad=True), torch.ones(6, 6, dtype=torch.bool).triu(1)
    with freebench.watch(catch_nan=True) as run:
        for step in range(6):
            torch.full((4096,), math.nan)  # for empty() to find
            buffer = torch.empty(4096)
            buffer[:36] = attend(weight, causal | (step == 4)).flatten()
            padded = torch.where(causal, weight.detach().log(), 0).nan_to_num()
            (buffer.clone()[:36].square().sum() + padded.sum()).backward()
            weight.grad = None
            run.step()
    (finding,) = run.findings
    assert (finding.line, finding.step) == (line_of(attend, "# softmax"), 4)
    assert f"mask, from test_catch_nan.py:{line_of(attend, '# mask')}" in finding.evidence


def scaled(loss_of, steps, **options):
    model = nn.Linear(8, 8)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", growth_interval=2)
    with freebench.watch(model, **options) as run:
        for step in range(steps):
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model(torch.randn(4, 8)), step)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1).item()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return run


def test_a_scalers_overflow_is_a_note_and_what_no_scale_mends_is_not():
    run = scaled(lambda y, _: y.float().square().sum(), 60, stop_on_nan=True)
    assert run.findings == []
    assert {each.advice for each in run.notes} == {"Not a fault: the loss scaler skipped this step."}
    assert len(scaled(lambda y, _: (y / 1e9).sqrt().nan_to_num().float().sum(), 40, catch_nan=True).findings) == 1
    (once,) = scaled(lambda y, step: (y.float().abs() * (step != 30)).sqrt().sum(), 40, catch_nan=True).findings
    assert (once.stage, once.step) == ("backward", 30)


def test_what_it_leaves_makes_the_nan_again(capsys):
    run, _ = train("forward nan", 6, 3)
    (finding,) = run.findings
    with pytest.raises(SystemExit, match="3"):
        main(["replay", f"freebench-out/{finding.reproducer}"])
    batch = safetensors.torch.load_file(f"freebench-out/{finding.batch}")
    data = numpy.random.default_rng(0)
    x, labels = [(data.standard_normal((32, 8), numpy.float32), data.integers(4, size=32)) for _ in range(4)][-1]
    assert batch["args.0"][:3].tolist() == x[:3].tolist()
    assert batch["args.1"].tolist() == KNOBS["forward nan"]
    assert batch["aten.cross_entropy_loss.target"].tolist() == labels.tolist()
    train(None, 3)
    assert batch["generator.cpu"].equal(torch.get_rng_state())
    assert re.search(r"freebench: step 3: \S+nan_training.py:\d+: nan", capsys.readouterr().err)
    (small,) = train("forward nan", 6, 3, reproducer_size="1KiB")[0].findings
    assert (small.batch, small.reproducer) == ("", "")


@pytest.mark.parametrize("fault", ["forward nan", "backward", "data"])
@pytest.mark.parametrize("options", [{}, {"steps": 3}])
def test_a_stop_comes_before_the_weights_are_spoilt(fault, options):
    with pytest.raises(FloatingPointError, match=f"step 3, .*:{place_of(fault)}\\.") as stopped:
        train(fault, 6, 3, stop_on_nan=True, **options)
    names = stopped.traceback[1].locals
    assert_same_bits(names["model"].state_dict(), train(None, 3, out="sound")[1].state_dict())
    assert all(each["step"] == 3 and each["exp_avg"].isfinite().all() for each in names["optimizer"].state.values())
    assert [each["line"] for each in read_report()["findings"]] == [place_of(fault)]


def test_what_is_ignored_does_not_stop_the_run():
    run, _ = train("forward nan", 6, 3, stop_on_nan=True, ignore=f"nan_training.py:{place_of('forward nan')}")
    assert (run.findings, len(run.notes)) == ([], 1)


def test_without_a_backward_pass_it_is_the_output_that_counts():
    with freebench.watch(catch_nan=True) as run, torch.no_grad():
        best = torch.full((), math.inf)
        output = Net()(torch.randn(2, 8), torch.tensor([-1.0, 1, 1]))
        assert output.isnan().all()
        assert best.item() > 0
    assert [(each.line, each.reached) for each in run.findings] == [(place_of("forward nan"), ("output",))]


@pytest.mark.parametrize("make", [lambda x: x.to_sparse(), lambda x: x * 1j, lambda x: x.to(torch.float8_e4m3fnuz)])
def test_a_nan_is_followed_through_other_kinds_of_tensor(make):
    with freebench.watch(catch_nan=True) as run:
        x = torch.tensor([-1.0, 1]).sqrt()  # culprit
        x = make(x)
        (x.to_dense().abs() if x.itemsize > 1 else x.float()).requires_grad_().sum().backward()
    assert [each.api for each in run.findings] == ["aten.sqrt.0.forward"]


def test_a_triton_kernel_is_named():
    kernels = pytest.importorskip("triton_kernels")
    with freebench.watch(catch_nan=True) as run, numpy.errstate(all="ignore"):
        for step in range(4):
            y = kernels.norm(torch.full((2, 8), float(step != 2), device=kernels.DEVICE))
            y.requires_grad_().sum().backward()
            run.step()
    assert [(each.api, each.step) for each in run.findings] == [("triton.norm_kernel.0.forward", 2)]


def grown(size_at, steps):
    weight, noise = torch.ones(64, requires_grad=True), torch.Generator().manual_seed(0)
    with warnings.catch_warnings(record=True) as said, freebench.watch(catch_nan=True) as run:
        warnings.simplefilter("always")
        for step in range(steps):
            x = (weight * torch.randn(64, generator=noise) * size_at(step)).half()  # culprit
            (x + torch.finfo(x.dtype).min * (weight < 0)).float().mean().mul(1e-4).backward()
            run.step()
    return run, [str(each.message) for each in said]


def test_growth_of_one_percent_a_step_is_announced_early():
    run, (message,) = grown(lambda step: 10 * 1.01**step, 900)
    overflow, (step, arrival) = run.findings[0].step, map(int, re.findall(r"step (\d+)", message))
    assert f":{line_of(grown)} is heading for an overflow" in message
    assert step <= overflow - 50
    assert abs(arrival - overflow) < 70  # a step's largest value is random


@pytest.mark.parametrize(
    "size_at", [lambda _: 5000, lambda step: 5000 * step / (step + 100), lambda s: 300 + 5000 * (s == 99)]
)
def test_large_values_that_do_not_grow_so_are_quiet(size_at):
    run, said = grown(size_at, 600)
    assert (run.findings, run.notes, said) == ([], [], [])


def test_a_run_in_progress_can_be_reported_and_its_folder_does_not_grow(capsys):
    weight, sizes = torch.ones(4, requires_grad=True), []
    with freebench.watch(catch_nan=True, quiet=True) as run:
        for step in range(3000):
            (weight - (step == 5) * 2).log().sum().backward()
            weight.grad = None
            run.step()
            if step % 1000 == 999:
                sizes.append(sum(each.stat().st_size for each in Path("freebench-out").rglob("*.*")))
        main(["report", "freebench-out"])
        assert "1 finding so far: the run has not ended" in capsys.readouterr().err
    assert max(sizes) - min(sizes) < 100
    assert json.loads(Path("freebench-out/report.json").read_text())["steps"] == 3000


@pytest.mark.parametrize("options", [{}, {"catch_nan": True}])
def test_the_scan_and_the_shadow_name_the_same_origin(options):
    def entropy(logits, allowed):
        logs = logits.masked_fill(~allowed, -math.inf).log_softmax(-1)
        return -(logs.exp() * logs).sum(-1)  # culprit

    with freebench.watch(**options) as run:
        kept = entropy(torch.randn(24, 5), torch.arange(5) < 3)
    assert kept.isnan().all()
    assert [(each.kind, each.line) for each in run.findings] == [("nan", line_of(entropy))]


@pytest.mark.parametrize(("repairs", "found"), [(False, ["aten.log"]), (True, [])])
def test_a_loss_that_is_skipped_is_named_unless_it_was_made_finite(repairs, found):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with freebench.watch(model, quiet=True, catch_nan=True) as run:
        for sign in (1, -1, 1):
            loss = (sign * model(torch.randn(8, 4)).square().sum()).log()
            if sign < 0 and repairs:
                loss.nan_to_num()
            if loss.isfinite():
                loss.backward()
                optimizer.step()
    assert [each.api.rsplit(".", 2)[0] for each in run.findings] == found
