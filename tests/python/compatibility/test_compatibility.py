"""What was released keeps working. released/ holds what each release wrote, which must never be rewritten."""

import json
import math
import shutil
from pathlib import Path

import freebench
import pytest
import safetensors
import surface
import torch
from freebench._cli import main
from helpers import ROOT, python

RELEASED = Path(__file__).with_name("released")


@pytest.fixture(params=sorted(RELEASED.glob("surface-*.json")), ids=lambda file: file.stem)
def promised(request):
    return json.loads(request.param.read_text())


def test_python_names_keep_their_parameters(promised):
    now = surface.python_names()
    for name, released in promised["python"].items():
        now[name] = [each.partition("=")[0] if each.partition("=")[0] in released else each for each in now[name]]
        assert [each for each in now[name] if each in released] == released, name
        positional = [each for each in released if "*" not in each and "(keyword)" not in each]
        assert now[name][: len(positional)] == positional, name
        assert all("=" in each or "*" in each for each in set(now[name]) - set(released)), name


def test_commands_keep_their_flags(promised):
    now = surface.flags()
    assert [(name, flag) for name, flags in promised["flags"].items() for flag in flags if flag not in now[name]] == []


def test_cpp_declarations_stay_and_new_fields_come_last(promised):
    now = surface.cpp_declarations(ROOT / "include/freebench")
    for scope, released in promised["cpp"].items():
        assert set(released) <= set(now[scope]), scope
        if scope.startswith(("struct", "enum")):
            assert now[scope][: len(released)] == released, scope


def holds(new, old):
    """Whether all of `old` is in `new`, which may have more fields."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def has_fields(new, old):
    """Whether `new` has each field of `old`, whatever its value."""
    if isinstance(old, dict):
        return all(key in new and has_fields(new[key], value) for key, value in old.items())
    return all(map(has_fields, new[:1], old[:1])) if isinstance(old, list) else type(new) is type(old)


@pytest.fixture
def stored(request):
    shutil.copytree(RELEASED / request.cls.release, ".", dirs_exist_ok=True)


def reopened(folder):
    return json.loads(freebench._engine.native.read_report(folder)[0])


@pytest.mark.usefixtures("stored")
class TestFirstRelease:
    release = "b3bed60"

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


@pytest.mark.usefixtures("stored")
class TestSecondRelease:
    release = "f212653"

    @pytest.mark.parametrize("folder", ["nan", "agreement"])
    def test_a_report_opens_whole(self, folder):
        assert holds(reopened(folder), json.loads(Path(folder, "report.json").read_text()))

    def test_a_plan_that_lowers_loads(self):
        assert freebench.Plan.load("advice/lowering.yaml") == freebench.Plan(lowered=(("0", "int8"),))

    def test_advice_keeps_its_fields(self):
        freebench.advise(torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.randn(8, 4), to="int8", out="new")
        new, old = (json.loads(Path(each, "advice.json").read_text()) for each in ("new", "advice"))
        assert has_fields(new, old)
        assert new["format"] == old["format"]

    def test_a_batch_is_stored_as_it_was(self):
        model = torch.nn.Linear(2, 1)
        with freebench.watch(model, catch_nan=True, out="new") as run:
            model(torch.tensor([[1.0, 2.0]])).mul(0).sub(1).log().sum().backward()
        new, old = (safetensors.safe_open(Path(each, run.findings[0].batch), "pt") for each in ("new", "nan"))
        assert (new.metadata(), new.keys()) == (old.metadata(), old.keys())
        assert torch.equal(new.get_tensor("args.0"), old.get_tensor("args.0"))

    def test_a_verification_that_was_cut_off_goes_on(self, capsys):
        with freebench.watch(out="record", handler="record", record="tensors", ops="neg,exp", quiet=True):
            torch.ones(2).neg().exp()
        main(["verify", "record", "--device", "cpu", "--out", "new"])
        head, *lines = Path("verified/verification.jsonl").read_text().splitlines()
        subject = json.loads(Path("new/verification.jsonl").read_text().splitlines()[0])["subject"]
        head = json.dumps(json.loads(head) | {"subject": subject})  # it names the record's file and time
        Path("verified/verification.jsonl").write_text("\n".join([head, *lines[:2]]))
        capsys.readouterr()
        main(["verify", "record", "--device", "cpu", "--out", "verified"])
        printed = capsys.readouterr().err
        assert "all 2 verified calls pass" in printed
        assert "resumed after 1 calls" in printed

    def test_a_baseline_still_excuses_its_finding(self):
        source = "import torch\n\n\ndef test_square():\n    torch.tensor([300.0]).half().square().item()\n"
        Path("test_square.py").write_text(source)
        ended = python("-m", "pytest", "--freebench", "--freebench-baseline", "baseline.json", "test_square.py")
        assert (ended.returncode, "1 have findings that do not fail" in ended.stdout) == (0, True)

    def test_json_keeps_its_fields(self, capfd):
        Path("train.py").write_text(
            "import torch\n"
            "model = torch.nn.Linear(2, 2, bias=False).half()\n"
            "model(torch.tensor([[1.0, 2.0]]).half()).exp().sum().backward()"
        )
        main(["run", "--json", "train.py"])
        new, old = json.loads(capfd.readouterr().out), json.loads(Path("run.json").read_text())
        old["result"]["coverage"]["skipped"] = {}  # its keys are data
        assert has_fields(new, old)
        assert new["format"] == old["format"]
