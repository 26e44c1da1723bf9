"""`freebench fuzz`, and the option `fuzz` in a training run."""

import argparse
import contextlib
import json
import pathlib
import runpy

import freebench
import pytest
import torch
from helpers import ROOT, assert_same_bits, command

EXAMPLE = ROOT / "examples/waiting_nan.py"
LINE = next(number for number, line in enumerate(EXAMPLE.read_text().splitlines(), 1) if "mask.sum(" in line)


def train(watch, is_sound=False, steps=3):
    torch.manual_seed(0)
    example = runpy.run_path(str(EXAMPLE))
    model = example["Classifier"]()
    model.pool = (lambda x, _: x.mean(1)) if is_sound else model.pool
    model.head = torch.nn.Sequential(torch.nn.BatchNorm1d(32), torch.nn.Dropout(), model.head)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    with watch:
        for _ in range(steps):
            tokens, mask, labels = example["batch"]()
            with torch.autocast("cpu"):
                losses.append(torch.nn.functional.cross_entropy(model(tokens, mask=mask), labels))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    return dict(enumerate([*losses, *model.state_dict().values(), torch.get_rng_state()]))


@pytest.mark.parametrize("options", [{}, {"budget": "50%"}])
def test_a_run_finds_the_fault_that_its_batches_do_not_show_and_stays_bit_identical(options, capsys):
    run = freebench.watch(fuzz=True, **options)
    assert_same_bits(train(run), train(contextlib.nullcontext()))
    assert (run.findings, run._report()["missed"], run._report()["steps"]) == ([], [], 3)
    assert [(each.line, each.change) for each in run.fuzzing.findings] == [(LINE, "row 0 of `mask` is all zeros")]
    assert "freebench: fuzz: 1 finding" in capsys.readouterr().err


def test_a_sound_model_is_quiet_there():
    train(run := freebench.watch(fuzz=True), is_sound=True)
    train(without := freebench.watch(), is_sound=True)
    assert run.coverage == without.coverage
    assert (run.fuzzing.findings, sum(run.fuzzing.tried.values()) >= 8) == ([], True)


def test_a_librarys_object_among_the_arguments_is_left_alone():
    class Remembering(torch.nn.Linear):
        def forward(self, x, cache):
            cache.calls += 1
            return super().forward(x)

    cache = argparse.Namespace(calls=0)
    with freebench.watch(fuzz=True) as run:
        Remembering(4, 4)(torch.randn(3, 4), cache=cache).sum().backward()
    assert (cache.calls, sum(run.fuzzing.tried.values()) >= 8) == (1, True)


def test_a_model_that_fails_in_a_trial_costs_one_warning():
    model, calls = torch.nn.Linear(2, 2), iter(range(1))
    model.register_forward_pre_hook(lambda *_: (next(calls), None)[1])
    run = freebench.watch(fuzz=True)

    def two_steps():
        with run:
            model(torch.randn(2))
            run.step()
            run.step()

    with pytest.warns(freebench.FreebenchWarning, match="trials of the option fuzz") as warnings:
        two_steps()
    assert (len(warnings), run.fuzzing) == (1, None)


def test_the_command_exits_3_and_writes_a_witness():
    result = command("fuzz", "--json", "--seconds", "3", EXAMPLE)
    (finding,) = json.loads(result.stdout)["result"]["findings"]
    assert (result.returncode, finding["line"]) == (3, LINE)
    assert pathlib.Path("freebench-out", finding["reproducer"]).exists()
