"""`rescue`, `advise` and `verify` leave a script's files, and a step's objects, as they were."""

import os
import random
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import freebench
import numpy
import pytest
import torch
from freebench._engine import native
from helpers import command
from torch import nn

pytestmark = pytest.mark.release

SAVES = """
    import atexit, multiprocessing, os, shutil, subprocess, safetensors.torch, torch
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    multiprocessing.set_start_method("spawn", force=True)
    os.chdir("run")
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    atexit.register(torch.save, model.state_dict(), "model.pt")
    try:
        for step in range(1000):
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            torch.save(model.state_dict(), "model.pt")
            assert torch.load("model.pt").keys() == model.state_dict().keys()
            safetensors.torch.save_file(model.state_dict(), "draft")
            os.replace("draft", "model.safetensors")
            shutil.rmtree("old", ignore_errors=True)
            os.makedirs(f"step{step}", exist_ok=True)
            subprocess.run("echo more >> log", shell=True, check=True)
    finally:
        torch.save(model.state_dict(), "model.pt")
"""


def files():
    return {each: each.is_file() and (each.read_bytes(), each.stat().st_mtime_ns) for each in Path("run").rglob("*")}


@pytest.fixture
def earlier_run(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("train.py").write_text(textwrap.dedent(SAVES))
    Path("run/old").mkdir(parents=True)
    for name in ("model.pt", "model.safetensors", "old/model.pt", "log"):
        Path("run", name).write_text("trained for a week")
    return files()


@pytest.mark.skipif(not native.FileGuard.is_available(), reason="this system has no seccomp")
@pytest.mark.parametrize("arguments", ["rescue --step 2", "advise --step 2", "verify --steps 2"])
def test_a_script_that_saves_in_every_step_changes_no_file(earlier_run, arguments):
    done = command(*arguments.split(), "train.py")
    assert done.returncode == 0, done.stderr
    assert files() == earlier_run


def test_with_writes_allowed_it_is_still_not_unwound(earlier_run):
    assert command("verify", "--allow-writes", "train.py").returncode == 0
    assert files() == earlier_run
    assert command("verify", "--allow-writes", "--steps", "1", "train.py").returncode == 0
    assert Path("run/log").read_text() == "trained for a weekmore\n"


def test_a_script_that_fails_shows_its_error_and_gives_its_status():
    Path("train.py").write_text("import sys, torch\nprint('no data', file=sys.stderr)\nsys.exit(7)")
    done = command("rescue", "train.py")
    assert (done.returncode, "no data" in done.stderr) == (7, True)


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["launcher", "group"])
def test_a_signal_reaches_the_program_once(send):
    Path("train.py").write_text(
        "import signal, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: open('signals', 'a').write('x'))\n"
        "open('ready', 'w')\n"
        "time.sleep(1.5)"
    )
    arguments = [sys.executable, "-m", "freebench", "run", "--json", "train.py"]
    with subprocess.Popen(arguments, start_new_session=True, stdout=subprocess.DEVNULL) as job:
        while not Path("ready").exists() and job.poll() is None:
            time.sleep(0.02)
        send(job.pid, signal.SIGTERM)
    assert Path("signals").read_text() == "x"


@pytest.mark.parametrize("tool", [freebench.rescue, freebench.advise])
def test_a_trial_leaves_the_objects_of_training_as_they_were(tool):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    optimizer = torch.optim.Adam(model.parameters())
    schedule, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.amp.GradScaler("cpu", growth_interval=1)
    own, of_numpy, losses = torch.Generator(), numpy.random.default_rng(0), []

    def step(model, x):
        loss = model(x * of_numpy.random() * random.random() + torch.rand(8, generator=own)).exp().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        losses.append(loss.item())
        return loss

    def state():
        owners = (model, optimizer, schedule, scaler)
        draws = (own.get_state().tolist(), of_numpy.bit_generator.state, random.getstate())
        return repr([[each.state_dict() for each in owners], draws, losses])

    step(model, x := torch.randn(16, 8))
    before = state()
    tool(model, x, step=step, quiet=True)
    assert state() == before


def test_the_gradients_of_a_closure_are_those_of_the_plain_step():
    model, x = nn.Linear(8, 8).half(), torch.randn(16, 8).half()
    optimizer = torch.optim.SGD(model.parameters(), 0)

    def closure():
        (loss := model(x).float().square().mean() * 1e-6).backward()  # the gradient underflows
        return loss

    steps = (lambda *_: (closure(), optimizer.step())[0], lambda *_: optimizer.step(closure))
    assert [freebench.rescue(model, x, step=each, quiet=True).before.gradients for each in steps] == [1, 1]
