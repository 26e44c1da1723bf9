"""Under `freebench run`, children that train are watched and merged, and a gate is never green by accident."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from helpers import command, read_report

pytestmark = pytest.mark.release

TRAIN = """
import os, sys, torch
def train(offset, steps=2):
    weight = torch.nn.Parameter(torch.ones(64))
    optimizer = torch.optim.SGD([weight], 1e-6)
    for step in range(steps):
        x = offset + torch.randn(256, 64)
        (((x * x).mean(0) - x.mean(0) ** 2) * weight).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        print("step", step, flush=True)

def rank(index, init=f"file://{os.getcwd()}/store", size=2):
    torch.distributed.init_process_group("gloo", init, rank=index, world_size=size)
    train(3000 * index)
    torch.distributed.destroy_process_group()
"""
LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(64))
    def training_step(self, x):
        x = x + 3000 * self.global_rank
        return (((x * x).mean(0) - x.mean(0) ** 2) * self.weight).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=2, logger=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(1024, 64), 256))
"""


def run(body, *flags, launcher=()):
    Path("x.py").write_text(TRAIN + "if __name__ == '__main__':\n" + textwrap.indent(textwrap.dedent(body), "    "))
    return command("run", *flags, *launcher, "x.py")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.mark.parametrize("way", ["spawn", "fork", "torchrun", "lightning"])
def test_ranks_are_watched_and_merged(way):
    body = {"torchrun": "rank(int(os.environ['RANK']), 'env://')", "lightning": LIGHTNING}.get(
        way, f"torch.multiprocessing.start_processes(rank, nprocs=2, start_method={way!r})"
    )
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port", str(free_port())]
    result = run(body, "--fail-on", "low", launcher=torchrun if way == "torchrun" else ())
    assert result.returncode == 3, result.stderr
    assert result.stderr.count("freebench: 1 finding") == result.stderr.count("rank 1 stands out") == 1
    assert "child processes" not in result.stderr
    report = read_report()
    assert ([each["rank"] for each in report["findings"]], report["steps"], report["gaps"]) == ([1], 2, [])
    assert command("report", "freebench-out").returncode == 0
    assert read_report() == report


def test_accelerates_single_process_is_watched_and_a_second_run_starts_afresh():
    launcher = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes", "1"]
    assert run("train(3000)", launcher=launcher).returncode == 0
    assert [each["kind"] for each in read_report()["findings"]] == ["cancellation"]
    assert run("train(0)", "--fail-on", "low").returncode == 0


def test_a_second_job_of_one_program_does_not_replace_the_first():
    body = """
        from multiprocessing import get_context
        for offset in (3000, 0):
            child = get_context("fork").Process(target=lambda: (os.environ.update(RANK="0"), train(offset)))
            child.start(), child.join()"""
    assert run(body, "--fail-on", "low").returncode == 3


def test_workers_that_load_and_helpers_that_compute_nothing_stay_unwatched():
    body = """
        import subprocess
        list(torch.utils.data.DataLoader(torch.ones(4, 2), num_workers=2, collate_fn=lambda rows: rows[0] * 2))
        subprocess.run([sys.executable, "-c", "import torch; torch.ones(2)"], check=True)
        train(0)"""
    assert run(body, "--fail-on", "low").returncode == 0
    assert [each.name for each in Path("freebench-out").iterdir() if each.is_dir()] == []
    assert read_report()["coverage"]["unseen"] == {"child processes": 2}


LOST_RANK = """
    def lost(index):
        if index == 1:
            os.environ.pop("FREEBENCH_RUN")
            os.execv(sys.executable, [sys.executable, "-c", "import x; x.rank(1)"])
        rank(0)
    torch.multiprocessing.start_processes(lost, nprocs=2, start_method="fork")"""


@pytest.mark.parametrize(
    ("body", "flags", "reason"),
    [
        ("train(0)", ["--modules", "none_such"], "nothing was checked"),
        ("train(0)", ["--steps", "9"], "nothing was checked"),
        ("train(0); os._exit(0)", [], "did not end its report"),
        (LOST_RANK, [], "1 of the 2 ranks left no report"),
    ],
)
def test_a_gate_fails_with_its_own_code_for_what_it_did_not_see(body, flags, reason):
    result = run(body, "--fail-on", "low", *flags)
    assert (result.returncode, reason in result.stderr.splitlines()[-1]) == (4, True), result.stderr


def test_an_earlier_report_does_not_pass_for_a_program_without_torch():
    assert run("train(0)", "--fail-on", "low").returncode == 0
    Path("idle.py").write_text("pass")
    result = command("run", "--fail-on", "low", "idle.py")
    assert (result.returncode, "freebench: nothing was checked" in result.stderr) == (4, True)


def test_report_brings_a_killed_runs_file_up_to_date_with_the_steps_left_out():
    Path("x.py").write_text(TRAIN + "import time; train(3000, 6); time.sleep(100)")
    launcher = [sys.executable, "-m", "freebench", "run", "--steps", "0-2", "x.py"]
    with subprocess.Popen(launcher, stdout=subprocess.PIPE, text=True) as job:
        next(line for line in job.stdout if line.startswith("step 5"))
        job.send_signal(signal.SIGKILL)
    assert command("report", "freebench-out").returncode == 0
    report = read_report()
    assert (report["steps"], report["findings"][0]["count"], report["complete"]) == (6, 3, False)
    assert report["coverage"]["unseen"] == {"steps that are filtered": 3}


def test_out_may_be_any_path():
    out = os.fsdecode(b" r\xe9sultats: [a], 'b'\n ")
    assert run("train(3000)", "--out", out, "--fail-on", "low").returncode == 3
    assert json.loads(Path(out, "report.json").read_text())["findings"]
    assert command("report", out).returncode == 0
