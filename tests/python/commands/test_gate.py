"""Checks for test suites and CI, and the commands that read reports."""

import os
import sys
from pathlib import Path

import freebench
import pytest
import torch
from freebench._cli import main
from helpers import line_of, overflowing, python, read_report

ONE = "import torch\nx = torch.tensor([300.0]).half()\na = x.square()\n"
TWO = "\n" + ONE + "b = x.pow(2)\n"


def exit_code(script, *flags):
    Path("train.py").write_text(script)
    try:
        main(["run", "--perturb", "to_cpu", *flags, "train.py"])
    except SystemExit as ending:
        return ending.code
    return 0


@pytest.fixture(autouse=True)
def _own_argv_and_path(monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.release
def test_fail_on_and_a_baseline():
    assert exit_code(ONE, "--out", "known") == 0
    assert exit_code(ONE, "--fail-on", "high") == 3
    assert exit_code(ONE + "raise SystemExit(0)", "--fail-on", "high") == 3
    assert exit_code(ONE + "raise SystemExit(9)", "--fail-on", "high") == 9
    assert exit_code("\n\n" + ONE, "--fail-on", "low", "--baseline", "known") == 0
    assert exit_code(TWO, "--fail-on", "low", "--baseline", "known/report.json") == 3
    mild = "import torch\ntorch.tensor([3.0]).half().sqrt()"
    assert [exit_code(mild, "--tolerance", "1e-6", "--fail-on", level) for level in ("low", "medium")] == [3, 0]


def test_compare_shows_what_appeared_went_or_got_worse(capsys):
    for out, scale, other in (("a", 2e-5, torch.square), ("b", 1e-6, torch.exp)):
        with freebench.watch(out=out, quiet=True):
            _kept = torch.linspace(0.05, 0.1, 64).half() * scale, other(overflowing())
    main(["compare", "a", "b"])
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "freebench: 1 appeared, 1 got worse, 1 went, 0 stayed"
    assert [name in line for name, line in zip(("aten.exp", "aten.mul", "aten.square"), lines[1:], strict=True)] == [
        True
    ] * 3


def test_report_reads_a_run_that_was_killed(capsys):
    script = "import os, torch, freebench\nwith freebench.watch() as run:\n"
    python("-c", script + "  y = torch.tensor(300.0).half().square(); run.step(); os.kill(os.getpid(), 9)")
    assert not read_report()["complete"]
    main(["report", "freebench-out"])
    assert "1 finding so far" in capsys.readouterr().err
    assert Path("freebench-out/report.html").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1, "findings": [{"ki', "is truncated"),
        ('{"name": "other"}', "is not a freebench report"),
        ("<html>", "is not a freebench report"),
        ('{"format": 7}', "format 7, which needs a newer freebench"),
        ('{"format": 1, "coverage": {}, "findings": 3}', "is damaged"),
    ],
)
def test_a_bad_report_is_named(text, message, capsys):
    Path("report.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main(["report", "."])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("is_terminal", "no_colour", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_the_summary_fits_a_screen_and_is_coloured_only_on_a_terminal(
    is_terminal, no_colour, coloured, capsys, monkeypatch
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(os, "environ", {"NO_COLOR": no_colour})
    with freebench.watch():
        exec("x.square().tolist()\n" * 30, {"x": overflowing()})
    printed = capsys.readouterr().err
    assert ("\x1b[" in printed) == coloured
    assert printed.count("\n") <= 24
    assert "freebench replay freebench-out/reproducers/" in printed


def naive_softplus(x):
    return x.exp().add(1).log()  # culprit


def test_check_and_assert_stable():
    x = torch.linspace(0, 20, 64).half().requires_grad_()
    assert [(each.kind, each.line) for each in freebench.check(naive_softplus, x)] == [
        ("overflow", line_of(naive_softplus))
    ]
    assert x.grad is None
    assert [each.stage for each in freebench.check(torch.sqrt, x)] == ["backward"]
    freebench.testing.assert_stable(torch.nn.functional.softplus, x)
    with pytest.raises(AssertionError, match=r"(?s)naive_softplus is not .*test_gate.py:\d+: overflow"):
        freebench.testing.assert_stable(naive_softplus, x)
    with pytest.raises(AssertionError, match="nothing was checked"):
        freebench.testing.assert_stable(torch.t, x.detach())
    assert list(Path().iterdir()) == []
