"""What the twins cannot follow is counted, makes the figure "at least", and does not pass a gate."""

import ctypes
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import freebench
import freebench.testing
import numpy
import pytest
import torch
from helpers import command, overflowing, read_report
from torch import nn


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy() * 2)


def raw_copy(target, x):
    """As a pybind11 kernel does it."""
    ctypes.memmove(target.data_ptr(), x.data_ptr(), x.nbytes)
    return target


DETOURS = {
    "numpy": through_numpy,
    "list": lambda x: torch.tensor(x.tolist()),
    "file": lambda x: (torch.save(x.detach(), "x.pt"), torch.load("x.pt"))[1],
    "dlpack": lambda x: torch.from_dlpack(numpy.from_dlpack(x.detach()).copy()),
    "kernel into empty": lambda x: raw_copy(torch.empty_like(x), x * torch.rand(())),  # new to that memory
    "kernel into zeros": lambda x: raw_copy(torch.zeros(x.shape), x),
    "kernel in place": lambda x: raw_copy(x * 2, x),
}


class Detour(nn.Linear):
    def forward(self, x, detour):
        y = super().forward(x)
        return (y * detour(y)).sum()


def headline(run):
    return run.summary().splitlines()[0]


@pytest.mark.parametrize("name", DETOURS)
def test_a_detour_is_counted(name):
    model, x = Detour(8, 8), torch.randn(4, 8)
    with freebench.watch(model, quiet=True) as run:
        model(x, DETOURS[name]).backward()
    assert ("at least" in headline(run), len(run.coverage.unseen)) == (True, 1)
    with pytest.raises(AssertionError, match="not shown to be"):
        freebench.testing.assert_stable(model, x, DETOURS[name])


def test_batches_from_numpy_and_metrics_in_it_are_no_detour():
    model = nn.Linear(8, 3)
    with freebench.watch(model, quiet=True) as run:
        for _ in range(3):
            logits = model(torch.from_numpy(torch.randn(4, 8).numpy()) + torch.zeros(8).add_(1))
            logits.detach().numpy().argmax()
            logits.square().sum().backward()
    assert ("at least" in headline(run), run.coverage.unseen) == (False, {})


def test_a_nested_watch_and_a_python_command_are_counted():
    with freebench.watch(quiet=True) as run:
        kept = torch.randn(8).exp()
        freebench.check(torch.exp, kept)
        subprocess.run([sys.executable, "-c", "pass"], check=True)
        subprocess.run("true", check=True)
    assert run.coverage.unseen == {"nested watches": 1, "Python programs that were started as commands": 1}
    assert "at least" in headline(run)


def test_a_thread_from_before_the_watch_is_watched():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with freebench.watch(quiet=True) as run:
            pool.submit(lambda: overflowing().square().sum().item()).result()
    assert [each.kind for each in run.findings] == ["overflow"]


def test_a_memory_limit_does_not_let_two_computations_pass():
    def chain(factor):
        return sum([x.sin() * factor for _ in range(30)])

    x = torch.randn(64, 64).bfloat16()
    freebench.testing.assert_same(lambda: chain(1), lambda: chain(1), twin_memory="300KB")
    with pytest.raises(AssertionError):
        freebench.testing.assert_same(lambda: chain(1), lambda: chain(1.01), twin_memory="300KB")


WORK = """
import concurrent.futures, multiprocessing, os, subprocess, sys, torch
def work(size):
    return torch.full([8], float(size)).half().square().sum().item()
if __name__ == "__main__":
    size = int(sys.argv[1])
"""
CHILDREN = {
    "pool": "with multiprocessing.get_context('fork').Pool(2) as pool: pool.map(work, [1, 1, 1, size])",
    "executor": "with concurrent.futures.ProcessPoolExecutor(1) as pool: pool.submit(work, size).result()",
    "command": "subprocess.run([sys.executable, '-c', f'import x; x.work({size})'])",
    "before exec": "work(size); os.execlp('true', 'true')",
    "after exec": "work(1); os.execv(sys.executable, [sys.executable, '-c', f'import x; x.work({size})'])",
}


def gate(body, size, *flags):
    Path("x.py").write_text(WORK + textwrap.indent(body, "    "))
    return command("run", "--fail-on", "low", *flags, "x.py", size)


@pytest.mark.release
@pytest.mark.parametrize("name", CHILDREN)
def test_a_gate_follows_the_program_into_other_processes(name):
    assert [gate(CHILDREN[name], size).returncode for size in (1, 300)] == [0, 3]


@pytest.mark.release
@pytest.mark.parametrize("how", ["'-c', 'pass'], env={}", "'-uI', '-c', 'pass']"])
def test_a_gate_does_not_pass_what_it_could_not_follow(how):
    body = f"work(1); subprocess.run([sys.executable, {how})"
    done = gate(body, 1)
    assert (done.returncode, "Python programs that were started as commands (1)" in done.stderr) == (4, True)
    assert gate(body, 1, "--allow-unseen").returncode == 0


SHARDED = """
import sys, torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

class Coarse(nn.Linear):
    def forward(self, x):
        return super().forward((x + 100) - 100)

torch.manual_seed(0)
model, x = Coarse(64, 64).bfloat16(), torch.randn(32, 64).bfloat16()
dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
model = fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,))) if sys.argv[1] == "sharded" else model
optimizer = torch.optim.SGD(model.parameters(), 0)
for _ in sys.argv[1:]:
    (model(x) * torch.randn(32, 64)).sum().backward()
optimizer.step()
"""


@pytest.mark.release
def test_a_sharded_model_has_the_gradient_error_of_the_plain_one():
    Path("x.py").write_text(SHARDED)
    errors = []
    for how in ("plain", "sharded"):
        assert command("run", "--out", how, "x.py", how).returncode == 0
        errors.append(read_report(how)["accuracy"][0]["gradient_error"])
    assert errors[1] == pytest.approx(errors[0], rel=0.05)
    assert errors[0] > 0.1
    assert "at least" in command("run", "x.py", "sharded", "twice").stderr


@pytest.mark.parametrize("skips_step", [False, True])
def test_an_infinite_loss_is_a_finding_although_nothing_reads_it(skips_step):
    model = nn.Linear(8, 8).half()
    with freebench.watch(model, quiet=True) as run:
        for size in (400, 1):
            loss = model(size * torch.randn(4, 8).half()).pow(2).float().mean()
            if loss.isfinite() or not skips_step:
                loss.backward()
    assert [(each.kind, "loss" in each.reached) for each in run.findings] == [("overflow", True)]


@pytest.mark.parametrize(("target", "count"), [(0, 1), (3, 0)])
def test_a_masked_target_makes_a_loss_infinite_and_a_masked_statistic_does_not(target, count):
    with freebench.watch(quiet=True) as run:
        logits = nn.Linear(8, 8)(torch.randn(8)).masked_fill(torch.arange(8) < 2, -torch.inf)
        loss, _ = nn.functional.cross_entropy(logits, torch.tensor(target)), logits.min()
        loss.backward()
    assert [each.reached for each in run.findings] == [("loss",)] * count


def test_an_infinite_number_that_is_clamped_is_no_loss():
    weight = torch.zeros(4, requires_grad=True)
    with freebench.watch(quiet=True) as run:
        scale = (weight.sum().abs() + 0).reciprocal().clamp(max=1).detach()
        (scale * weight.exp().sum()).backward()
    assert run.findings == []


@pytest.mark.parametrize(
    ("compute", "count"), [(lambda x: -x.exp(), 1), (lambda x: x.masked_fill(x > 9, -torch.inf), 0)]
)
def test_catch_nan_names_a_minus_infinity_that_is_read_unless_the_program_put_it_there(compute, count):
    with freebench.watch(quiet=True, catch_nan=True) as run:
        compute(torch.tensor([1.0, 95.0])).sum().item()
    assert len(run.findings) == count
