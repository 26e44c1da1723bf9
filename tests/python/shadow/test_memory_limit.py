"""The shadow fits the memory that it is given, and says the same as with plenty."""

import functools
import os
import signal
import tempfile
import textwrap
from pathlib import Path

import freebench
import pytest
import sized
import torch
from helpers import assert_same_bits, line_of, python, read_report

PRELUDE = """
import freebench, os, resource, torch
torch.set_num_threads(1)
def status(name):
    return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith(name))
with freebench.watch(quiet=True):
    torch.ones(1 << 20).exp()
"""


def printed_by(script):
    """A freed tensor leaves that process at once, so that its memory does not depend on luck."""
    ended = python("-c", PRELUDE + textwrap.dedent(script), env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"})
    assert ended.returncode == 0, ended.stderr[-1000:]
    return ended.stdout.split()


@pytest.mark.parametrize("limit", ["200kB", "6MB"])
@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_step_far_beyond_the_limit_is_checked_whole(dtype, is_faulty, limit):
    run, weights = sized.train(dtype, is_faulty, functools.partial(freebench.watch, twin_memory=limit))
    (step,) = run.accuracy
    assert step.gradient_error == pytest.approx(sized.true_error(dtype, is_faulty), rel=0.02)
    assert (step.lower_bound, run.coverage.failed, read_report()["missed"]) == ((), {}, [])
    assert step.floor > 0
    assert not step.parameter.endswith("key.bias")  # which is zero in exact arithmetic
    culprit = (line_of(sized.Block), f"blocks.{sized.FAULTY}")
    assert [(each.line, each.module) for each in run.findings] == [culprit] * is_faulty
    assert run.memory.on_host <= run.memory.limit < run.memory.on_disk
    assert "to temporary files" in run.summary()
    assert_same_bits(weights, sized.train(dtype, is_faulty)[1])


def test_the_limit_holds_for_what_the_system_counts():
    plain, watched, error = printed_by("""
        def grown():
            before = status("RssAnon")
            kept = [torch.full((1 << 20,), i + 1.0) / 3 for i in range(40)]
            print(status("RssAnon") - before)
            return kept
        first = grown()
        with freebench.watch(quiet=True, twin_memory="32MB") as run:
            second = grown()
            wide = run._session.wide_value(second[0])
        print(float((wide - 1 / 3).abs().max() / (second[0].double() - 1 / 3).abs().max()))""")
    assert int(watched) - int(plain) < 1.1 * 32e6  # of 335 MB of twins
    assert float(error) < 0.01


def test_a_twin_that_waits_takes_about_a_byte_for_each_value():
    x = torch.randn(1 << 17)
    with freebench.watch(twin_memory="24MB") as run:
        kept = [x / (3 + index) for index in range(60)]  # 63 MB in float64
        errors = [run._session.wide_value(each) - x.double() / (3 + index) for index, each in enumerate(kept[:3])]
    assert run.memory.on_disk == 0
    assert 0 < errors[0].norm() < 0.01 * (kept[0] - x.double() / 3).norm()


@pytest.mark.parametrize(("limit", "counted"), [("RLIMIT_DATA", "VmData"), ("RLIMIT_AS", "VmSize")])
def test_the_program_gets_the_memory_that_it_would_have_had_alone(limit, counted):
    (dropped,) = printed_by(f"""
        def program():
            kept = [torch.ones(2 << 20).exp() for _ in range(10)]  # 84 MB
            return torch.ones(75 << 20, dtype=torch.int32)  # 315 MB
        resource.setrlimit(resource.{limit}, (status("{counted}") + 450_000_000,) * 2)
        program()
        with freebench.watch(quiet=True) as run:
            program()
        print(run.coverage.twins_dropped)""")
    assert (int(dropped) > 0) == (limit == "RLIMIT_AS")  # which counts the files too


def test_an_allocation_that_could_never_succeed_costs_no_twin():
    with freebench.watch() as run:
        kept = torch.ones(1 << 16) / 3
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(1 << 50, dtype=torch.uint8)
        assert run._session.wide_value(kept)[0] == 1 / 3


def test_the_files_are_private_and_gone_after_a_kill():
    Path("spill").mkdir()
    script = """
        with freebench.watch(quiet=True, twin_memory="1MB"):
            kept = torch.ones(1 << 20) / 3
            print(any(os.environ["TMPDIR"] + "/freebench" in line for line in open("/proc/self/maps")))
            print(len(os.listdir("spill")), flush=True)
            os.kill(os.getpid(), 9)"""
    ended = python("-c", PRELUDE + textwrap.dedent(script), env=os.environ | {"TMPDIR": str(Path("spill").resolve())})
    assert (ended.returncode, ended.stdout.split()) == (-signal.SIGKILL, ["True", "0"])
    assert list(Path("spill").iterdir()) == []


def test_without_a_disk_a_step_beyond_the_limit_is_a_counted_skip(monkeypatch):
    tempfile.gettempdir()  # Python's own files stay where they are
    monkeypatch.setenv("TMPDIR", "/none/such")
    with pytest.warns(freebench.FreebenchWarning, match="Set TMPDIR") as warned:
        run, weights = sized.train(torch.float32, False, functools.partial(freebench.watch, twin_memory="6MB"))
    assert (len(warned), run.coverage.failed, run.findings) == (1, {}, [])
    assert run.coverage.skipped["memory limit"] > 0
    assert any("lack of memory" in each for each in read_report()["missed"])
    assert_same_bits(weights, sized.train(torch.float32, False)[1])


def test_without_a_disk_or_a_cap_the_twins_take_the_memory_that_is_free():
    assert printed_by("""
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)
        with freebench.watch(quiet=True) as run:
            kept = torch.ones(20 << 20) / 3
        print(run.memory.on_host > 300e6, run.memory.on_disk, run.coverage.checked)""") == ["True", "0", "1"]


def test_a_forked_child_leaves_the_twins_alone():
    with freebench.watch(twin_memory="1MB") as run:
        kept = torch.ones(1 << 20) / 3
        if (child := os.fork()) == 0:
            os._exit(int(torch.ones(1 << 20).sum() != 1 << 20))
        assert os.waitpid(child, 0)[1] == 0
        assert run._session.wide_value(kept).eq(1 / 3).all()


def test_the_memory_is_given_back_when_the_watch_ends():
    (left,) = printed_by("""
        @torch.library.custom_op("subject::cached", mutates_args=())
        def cached(x: torch.Tensor) -> torch.Tensor:
            return x / 3
        kept = []
        freebench.register_reference(cached, lambda x: kept.append(torch.ones(1 << 14)) or x / 3)
        cached(torch.ones(3))
        before = status("RssAnon")
        with freebench.watch(quiet=True):
            cached(torch.ones(4 << 20)).exp().sum()
        print(status("RssAnon") - before)""")
    assert int(left) < 16e6  # of over 100 MB
