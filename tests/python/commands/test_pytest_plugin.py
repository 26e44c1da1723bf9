import json
import re
from pathlib import Path

import pytest
from helpers import python

TESTS = """
import pytest, torch

def mean_square(size):
    return torch.full([4], size).half().square().mean()

def test_sound():
    assert mean_square(3.0) == 9

def test_overflows():
    assert (y := mean_square(300.0)) > 0

@pytest.mark.freebench(ignore="op=square")
def test_known():
    assert (y := mean_square(300.0)) > 0

@pytest.mark.freebench(enabled=False)
def test_unwatched():
    assert (y := mean_square(300.0)) > 0

def test_fails_by_itself():
    assert mean_square(300.0) == 0, "its own reason"

def test_skips():
    mean_square(300.0).item()
    pytest.skip()

def test_has_no_tensor():
    assert 1
"""


def run(*arguments):
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "--strict-markers", *arguments)
    return set(re.findall(r"^FAILED \S+::(\w+)", done.stdout, re.MULTILINE)), done.stdout + done.stderr


def test_a_finding_fails_its_test_and_a_baseline_excuses_only_what_it_has():
    Path("test_it.py").write_text(TESTS)
    failed, printed = run("--freebench")
    assert failed == {"test_overflows", "test_fails_by_itself"}
    assert "test_it.py:5: overflow (high) in aten.square" in printed
    assert "its own reason" in printed
    assert re.search(r"calls checked in 4 tests. 1 failed by a finding, .* 1 had nothing to check", printed)
    assert Path(re.search(r"page: (\S+)", printed)[1]).exists()

    baseline = ["--freebench", "-n", "1", "--freebench-baseline", "known.json"]
    assert run(*baseline, "--freebench-update-baseline")[0] == {"test_fails_by_itself"}
    assert [*json.loads(Path("known.json").read_text())["tests"]] == ["test_it.py::test_overflows"]
    assert str(Path.cwd()) not in Path("known.json").read_text()
    Path("test_it.py").write_text("\n\n" + TESTS + "def test_new():\n    assert mean_square(400.0).item() > 0")
    assert run(*baseline)[0] == {"test_new", "test_fails_by_itself"}


def test_without_the_flag_torch_is_not_imported():
    Path("test_it.py").write_text(
        "import pytest, sys\n@pytest.mark.freebench(steps=1)\n"
        "def test_it():\n    assert 'freebench' in sys.modules and not {'torch', 'numpy'} & {*sys.modules}"
    )
    printed = run("-p", "freebench._pytest.plugin", "--disable-plugin-autoload")[1]
    assert "1 passed" in printed
    assert "calls checked" not in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--freebench-baseline", "none.json"], "make it with"), (["--freebench-baseline=a.txt"], "cannot use")],
)
def test_a_bad_baseline_is_refused(arguments, message):
    Path("a.txt").write_text("[]")
    assert message in run("--freebench", *arguments)[1]
