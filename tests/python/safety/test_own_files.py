"""freebench replaces, moves and removes only what it wrote, and what has not changed since."""

import json
import os
import shutil
from pathlib import Path

import freebench
import pytest
import torch
from freebench._cli.main import main
from freebench._engine import native
from helpers import ROOT, overflowing, python, read_report
from torch import nn

NAMES = [
    "report.json",
    "report.html",
    "steps.csv",
    "journal.jsonl",
    "main/model.pt",
    "main/report.json",
    "process1/notes.txt",
    "rank0/report.json",
    "rank0/step0/weights.npy",
    "rank0/grad_summary_0.csv",
    "step0/rank/model.pt",
    "step0/rank/dump.json",
    "reproducers/rank0-notes.txt",
]


def faulty_run(**options):
    with freebench.watch(out="runs", quiet=True, **options) as run:
        overflowing().square().sum().item()
    return run


def monitored_run():
    model = nn.Linear(2, 2)
    with freebench.GradientMonitor(model, out="runs"):
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.mark.filterwarnings("ignore::freebench.FreebenchWarning")
@pytest.mark.parametrize("text", ['{"mine": 1}', ""])
@pytest.mark.parametrize("work", [faulty_run, lambda: faulty_run(handler="record"), monitored_run])
def test_the_users_files_stay_where_and_as_they_are(work, text):
    files = [Path("runs", name) for name in NAMES if text or name != "journal.jsonl"]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    work(), work()
    assert [str(each) for each in files if not each.exists() or each.read_text() != text] == []


def test_a_report_under_another_name_is_still_the_folders(capsys):
    Path("runs").mkdir()
    Path("runs/report.json").write_text("{}")
    with freebench.watch(out="runs"):
        overflowing().square().sum().item()
    assert "report: runs/report.1.json" in capsys.readouterr().err
    main(["report", "runs"])
    assert "1 finding" in capsys.readouterr().err


def test_a_table_that_was_edited_stays_and_the_rest_moves_aside():
    faulty_run()
    Path("runs/apis.csv").write_text("with my remarks")
    faulty_run()
    assert Path("runs/apis.csv").read_text() == "with my remarks"
    assert sorted(each.name for each in Path("runs/earlier/1").glob("*.csv")) == ["modules.csv", "steps.csv"]


def test_a_log_that_the_program_opens_meanwhile_is_kept():
    with freebench.watch(out="runs", quiet=True) as run:
        Path("runs/journal.jsonl").write_text('{"loss": 1}\n')
        for _ in range(3):
            torch.ones(2).exp()
            run.step()
    assert Path("runs/journal.jsonl").read_text() == '{"loss": 1}\n'


def test_a_link_is_neither_followed_nor_replaced():
    Path("mine").write_text("mine")
    Path("plan.yaml").symlink_to("mine")
    assert native.write_own("plan.yaml", b"ours").name == "plan.1.yaml"
    assert (Path("plan.yaml").is_symlink(), Path("mine").read_text()) == (True, "mine")


def test_the_folder_of_an_earlier_release_is_moved_aside():
    shutil.copytree(ROOT / "tests/python/compatibility/released/b3bed60/run", "runs")
    old = read_report("runs")
    faulty_run()
    assert read_report("runs/earlier/1") == old != read_report("runs")


def test_a_plan_is_replaced_only_while_it_is_unchanged():
    def advise(to):
        return freebench.advise(nn.Sequential(nn.Linear(32, 32)), torch.randn(8, 32), to=to, quiet=True).file

    file = advise("int8")
    assert advise("float16") == file
    file.write_text(edited := file.read_text() + "# mine\n")
    assert freebench.Plan.load(advise("int8")).lowered == (("0", "int8"),)
    assert file.read_text() == edited


def test_a_reproducer_holds_nothing_from_between_a_views_values():
    table = torch.stack([torch.full([64], 300.0), torch.full([64], 1234.0)], 1).half()
    with freebench.watch(quiet=True) as run:
        table[:, 0].square().sum().item()
    stored = Path("freebench-out", run.findings[0].reproducer).read_bytes()
    assert table[0, 0].numpy().tobytes() in stored
    assert table[0, 1].numpy().tobytes() not in stored


def test_the_ranks_share_the_size_of_the_reproducers():
    script = """if True:
        import freebench, os, torch
        for rank in "012":
            os.environ["RANK"] = rank
            with freebench.watch(reproducer_size=10_000, quiet=True):
                torch.full([2000], 300.0).half().square().sum().item()"""
    assert python("-c", script).returncode == 0
    sizes = [each.stat().st_size for each in Path("freebench-out/reproducers").iterdir()]
    assert (len(sizes), sum(sizes) <= 10_000) == (2, True)


def test_a_temporary_folder_of_a_killed_process_is_cleared_by_the_next(tmp_path):
    script = "import freebench, os, torch; freebench.check(lambda x: {}, torch.ones(2))"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    python("-c", script.format("os.kill(os.getpid(), 9)"), env=environment)
    assert json.loads(next(tmp_path.glob("freebench-*/report.json")).read_text())["complete"] is False
    python("-c", script.format("x"), env=environment)
    assert list(tmp_path.glob("freebench-*")) == []
