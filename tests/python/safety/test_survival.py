"""Kills, a full disk, no memory, a second run in the same folder, and input beyond the limits."""

import ctypes
import json
import multiprocessing
import os
import random
import resource
import signal
import time
import warnings
from pathlib import Path

import freebench
import pytest
import torch
from freebench._engine import native
from helpers import command, overflowing, read_report


def in_child(function, *arguments):
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    return child


def overflow_forever(out, finished):
    with freebench.watch(out=out, quiet=True) as run:
        while True:
            # Each of the first steps has a fault at a line of its own.
            line = min(finished.value, 40)
            kept = eval(compile("\n" * line + "x * x", "program.py", "eval"), {"x": overflowing()})
            run.step()
            finished.value += kept.isinf().any().item()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_twenty_kills_at_random_moments_lose_no_finished_step():
    chance = random.Random(0)
    for kill in range(20):
        finished = multiprocessing.Value("q", 0, lock=False)
        child = in_child(overflow_forever, f"out{kill}", finished)
        least = chance.choice([1, 10, 50, 300])
        while finished.value < least:
            assert child.is_alive()
        time.sleep(chance.random() / 100)
        os.kill(child.pid, (signal.SIGKILL, signal.SIGTERM)[kill % 2])
        child.join()
        report = json.loads(native.read_report(f"out{kill}")[0])
        assert not report["complete"]
        assert finished.value <= report["steps"] <= finished.value + 1
        assert sum(each["count"] for each in report["findings"]) == report["steps"]
    assert "so far: the run has not ended" in command("report", "out19").stderr
    assert Path("out19/report.html").exists()


def limited(limit, size, work):
    """Runs `work` in a child under a resource limit. Returns what that returns, and its warnings."""
    ours, theirs = multiprocessing.Pipe()

    def run():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", freebench.FreebenchWarning)
            result = work(lambda: resource.setrlimit(limit, (size(), -1)))
        theirs.send((result, [str(each.message) for each in caught if each.category is freebench.FreebenchWarning]))

    child = in_child(run)
    child.join()
    assert child.exitcode == 0
    return ours.recv()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("options", [{}, {"handler": "record"}, {"handler": "record", "record": "tensors"}])
def test_a_full_disk_is_one_warning(options):
    def work(fill):
        with freebench.watch(quiet=True, **options) as run:
            for step in range(5):
                if step == 1:
                    fill()
                kept = overflowing().square() if step % 2 else overflowing().exp()
                run.step()
        return kept.isinf().any().item(), len(run.findings)

    result, given = limited(resource.RLIMIT_FSIZE, lambda: 10, work)
    assert result == (True, 0 if options else 2)
    assert len(given) == 1
    assert "cannot write" in given[0]
    assert read_report()["format"] == 1  # the last that fitted is still whole


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("perturb", ["shadow", "improve_precision"])
def test_running_out_of_memory_in_a_second_run_is_one_warning(perturb):
    def size():
        return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (250 << 20)

    def work(tighten):
        x = torch.ones(64 << 20, dtype=torch.bfloat16)
        with freebench.watch(quiet=True, perturb=perturb) as run:
            tighten()
            firsts = [x.neg()[0].item() for _ in range(3)]
            overflowing().square().sum().item()
        return firsts, len(run.findings), len(run.coverage.failed)

    result, given = limited(resource.RLIMIT_AS, size, work)
    assert result[:2] == ([-1] * 3, 1)
    assert result[2] > 0
    assert len(given) == 1
    assert "allocate" in given[0]


@pytest.mark.parametrize("options", [{}, {"perturb": "add_noise"}, {"handler": "record", "level": "mix"}])
def test_memory_is_flat_over_2000_steps(options):
    class Info(ctypes.Structure):
        _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "used", "g", "h")]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    used = []
    with freebench.watch(quiet=True, **options):
        for _ in range(2000):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            overflowing().square().sum().item()
            optimizer.step()
            used.append(mallinfo().used + mallinfo().mapped)
    # The timeline halves its spans as the steps double, so it is as large at both. The bound is the smallest
    # allocation, once in each step, beside the shadow's entry in run.accuracy.
    assert min(used[1980:]) - min(used[990:1000]) < (32 if options else 288) * 1000


def faulty_run(function, **options):
    with freebench.watch(quiet=True, **options):
        function(overflowing()).sum().item()


def operators_in(folder):
    return [each["api"].split(".")[1] for each in json.loads(native.read_report(folder)[0])["findings"]]


def test_a_second_run_moves_the_first_aside_with_its_reproducers():
    Path("freebench-out").mkdir()
    Path("freebench-out/notes.txt").write_text("mine")
    for function in (torch.square, torch.exp, torch.sinh):
        faulty_run(function)
    folders = ["freebench-out/earlier/1", "freebench-out/earlier/2", "freebench-out"]
    assert [operators_in(each) for each in folders] == [["square"], ["exp"], ["sinh"]]
    for folder in folders:
        kept = [str(file.relative_to(folder)) for file in Path(folder, "reproducers").iterdir()]
        assert kept == [read_report(folder)["findings"][0]["reproducer"]]
        assert Path(folder, "report.html").exists()
    assert Path("freebench-out/notes.txt").exists()


def test_a_smaller_job_does_not_mix_with_the_ranks_of_the_one_before(monkeypatch):
    for function, ranks in ((torch.square, 3), (torch.exp, 2)):
        for report in Path("freebench-out").glob("*/report.json"):
            os.utime(report, (0, 0))  # as if written before this process began
        for rank in range(ranks):
            monkeypatch.setenv("RANK", str(rank))
            faulty_run(function)
    assert operators_in("freebench-out") == ["exp"] * 2
    assert operators_in("freebench-out/earlier/1") == ["square"] * 3


def test_two_runs_at_once_keep_apart(capsys):
    with freebench.watch(quiet=True):
        with freebench.watch():
            overflowing().exp().sum().item()
        overflowing().square().sum().item()
    assert [operators_in("freebench-out"), operators_in("freebench-out/concurrent1")] == [["square"], ["exp"]]
    assert "page: freebench-out/concurrent1/report.html" in capsys.readouterr().err


def test_a_second_gradient_monitor_moves_the_first_aside():
    model = torch.nn.Linear(2, 1)
    for steps in (3, 1):
        with freebench.GradientMonitor(model):
            for _ in range(steps):
                model(torch.ones(2)).sum().backward()
                torch.optim.SGD(model.parameters(), 0.1).step()
    assert [len(list(Path(each).glob("rank0/*.csv"))) for each in ("freebench-out/earlier/1", "freebench-out")] == [
        3,
        1,
    ]


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ops: " + "x" * 2**20, "larger than 1 MiB"),
        ("ops: " + "[" * 5000, "nested more than 32"),
        (LAUGHS, "aliases expanded"),
        ("ops: &a [*a]", "alias lies within"),
        ("out: " + "x" * 5000, "longer than 4,096"),
        ("ops: " + "x," * 200_000, "more than 100,000 items"),
        ('steps: "0-99999999999"', "steps: 99999999999 is beyond the limit"),
    ],
    ids=range(7),
)
def test_a_config_beyond_the_limits_is_refused(text, words):
    Path("config.yaml").write_text(text)
    with pytest.raises(ValueError, match=words):
        freebench.watch(config="config.yaml")


def test_keywords_and_reports_beyond_the_limits_are_refused():
    with pytest.raises(ValueError, match=r"steps: .*100,000"):
        freebench.watch(steps=range(0, 10**15, 2))
    Path("deep.json").write_text('{"format": 1, "x": ' + "[" * 10**6)
    with pytest.raises(ValueError, match="nested more than 32"):
        native.read_report("deep.json")
    os.truncate("deep.json", 2**31)
    with pytest.raises(ValueError, match="larger than 1 GiB"):
        native.read_report("deep.json")
