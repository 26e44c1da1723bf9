"""What was released keeps working. Commit b3bed60 wrote everything in released/, which must never be rewritten."""

import json
import math
import shutil
from pathlib import Path

import freebench
import pytest
import surface
import torch
from freebench._cli import main
from helpers import ROOT

RELEASED = Path(__file__).with_name("released")
SURFACE = json.loads((RELEASED / "surface.json").read_text())


def test_python_names_keep_their_parameters():
    now = surface.python_names()
    for name, released in SURFACE["python"].items():
        assert [each for each in now[name] if each in released] == released, name
        positional = [each for each in released if "*" not in each and "(keyword)" not in each]
        assert now[name][: len(positional)] == positional, name
        assert all("=" in each or "*" in each for each in set(now[name]) - set(released)), name


def test_commands_keep_their_flags():
    now = surface.flags()
    assert [(name, flag) for name, flags in SURFACE["flags"].items() for flag in flags if flag not in now[name]] == []


def test_cpp_declarations_stay_and_new_fields_come_last():
    now = surface.cpp_declarations(ROOT / "include/freebench")
    for scope, released in SURFACE["cpp"].items():
        assert set(released) <= set(now[scope]), scope
        if scope.startswith(("struct", "enum")):
            assert now[scope][: len(released)] == released, scope


def holds(new, old):
    """Whether all of `old` is in `new`, which may have more fields."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


@pytest.fixture
def stored():
    shutil.copytree(RELEASED / "format1", ".", dirs_exist_ok=True)


def reopened(folder):
    return json.loads(freebench._engine.native.read_report(folder)[0])


@pytest.mark.usefixtures("stored")
class TestFormat1:
    @pytest.mark.parametrize("folder", ["run", "preheat"])
    def test_a_report_opens_whole(self, folder):
        assert holds(reopened(folder), json.loads(Path(folder, "report.json").read_text()))
        main(["report", folder])
        assert Path(folder, "report.html").exists()

    def test_learnt_limits_are_used(self):
        with freebench.watch(perturb="improve_precision", limits="preheat/report.json") as run:
            torch.ones(2).half().pow(2)
        assert (run.coverage.checked, run.findings) == (2, [])

    def test_a_journal_adds_its_steps(self):
        report = reopened("killed")
        assert (report["steps"], report["findings"][0]["count"]) == (3, 3)

    def test_a_reproducer_replays(self, capsys):
        with pytest.raises(SystemExit, match="3"):
            main(["replay", str(next(Path("run/reproducers").iterdir()))])
        assert "now: overflow" in capsys.readouterr().err

    def test_a_plan_loads(self):
        planned = freebench.PlannedModule("0", "float32", ("float16",))
        assert freebench.Plan.load("plan.yaml") == freebench.Plan((planned,), ("train.py:6",))

    def test_records_agree_with_todays(self, capsys):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False)).half()
        torch.nn.init.ones_(model[0].weight)
        with freebench.watch(model, out="new-record", handler="record", level="mix", quiet=True) as run:
            run.save(torch.tensor([1.0, math.inf, math.nan]), "odd")
            model(torch.ones(1, 2).half()).sum().backward()
        with freebench.watch(out="new-tensors", handler="record", record="tensors", ops="neg", quiet=True):
            torch.ones(2).neg()
        for name in ("record", "tensors"):
            main(["compare", name, f"new-{name}"])
            assert capsys.readouterr().err.startswith("freebench: no difference\n")

    def test_gradient_directions_are_compared(self):
        assert freebench.compare_gradients("gradients", "gradients", "out")[0].overall == [1]
