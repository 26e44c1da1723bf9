import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import freebench
import pytest
import surface
from freebench import _builds
from freebench._cli import main
from freebench._engine import native
from helpers import ROOT, command, python, read_report

FAULTY = "import sys, torch\ntorch.tensor([300.0]).half().square()\n"


def test_the_demo_names_its_planted_fault():
    demo = ROOT / "examples/demo.py"
    line = next(n for n, text in enumerate(demo.read_text().splitlines(), 1) if "# the fault" in text)
    done = command("run", demo)
    assert done.returncode == 0
    assert done.stdout == python(demo).stdout
    assert re.search(rf"1\. \S*demo.py:{line}: overflow \(high\) in aten.pow.0.forward, module norm", done.stderr)


@pytest.mark.parametrize("target", [["job/train.py"], ["-m", "job.train"]])
def test_the_program_keeps_its_arguments_imports_and_exit_code(target):
    Path("job").mkdir()
    Path("job/train.py").write_text(FAULTY + "print(__name__, sys.argv[1:], sys.path[0])\nsys.exit(7)")
    arguments = [*target, "--out", "x", "-m", "--help"]
    done = command("run", "--out", "ours", "--perturb", "to_cpu", *arguments)
    assert (done.returncode, done.stdout) == (7, python(*arguments).stdout)
    assert read_report("ours")["findings"][0]["line"] == 2


def test_an_exception_looks_as_it_would_without_freebench():
    Path("train.py").write_text(FAULTY + "raise ValueError('mine')")
    done = command("run", "--quiet", "--perturb", "to_cpu", "train.py")
    assert (done.returncode, done.stderr) == (1, python("train.py").stderr)
    assert len(read_report()["findings"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--perturb", "nochange", "train.py"], "did you mean 'no_change'"),
        (["--pertrub", "no_change", "train.py"], "did you mean 'perturb'"),
        (["--out", "train.py/out", "train.py"], "out: cannot write"),
        (["--config", "train.py", "train.py"], "train.py, line"),
        (["absent.py"], "no script 'absent.py'"),
        ([], "name a script"),
    ],
)
def test_a_bad_option_exits_2_before_the_script_runs(arguments, message, capsys):
    Path("train.py").write_text("print('ran')")
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    printed = capsys.readouterr()
    assert message in printed.err
    assert printed.out == ""


@pytest.mark.release
def test_the_path_for_other_devices_finds_the_same():
    demo = ROOT / "examples/demo.py"
    command("run", "--out", "eigen", demo)
    command("run", "--out", "aten", demo, env=os.environ | {"FREEBENCH_KERNELS": "aten"})
    eigen, aten = (
        [(f["api"], f["kind"], f["count"]) for f in read_report(out)["findings"]] for out in ("eigen", "aten")
    )
    assert eigen == aten != []


def test_another_torch_gives_the_mend():
    done = python("-c", "import torch; torch.__version__ = '2.99.0'; from freebench import watch")
    assert re.search(r"ImportError: freebench has no build for torch 2.99.0.*python\S* -m freebench build", done.stderr)


@pytest.mark.parametrize("ending", ["", "sys.exit()"])
def test_a_tensor_in_the_scripts_globals_counts_as_kept(ending):
    Path("train.py").write_text("import sys, torch\ny = torch.tensor([300.0]).half().square()\n" + ending)
    assert command("run", "--fail-on", "high", "train.py").returncode == 3


def test_help_has_every_option_in_a_group_and_needs_no_torch():
    done = python("-X", "importtime", "-m", "freebench", "run", "--help")
    assert not re.search(r"\| +(torch|numpy)$", done.stderr, re.MULTILINE)
    grouped = done.stdout.partition("where the results go:")[2]
    assert [name for name, _, _ in native.option_help() if f"--{name}" not in grouped] == []


def test_every_command_has_json():
    assert [name for name, flags in surface.flags().items() if "--json" not in flags] == ["pytest"]


@pytest.mark.release
def test_json_is_alone_on_stdout_whatever_the_program_prints():
    def result(*arguments, status=0):
        done = command(arguments[0], "--json", *arguments[1:])
        document = json.loads(done.stdout)
        assert (document["format"], document["status"], done.returncode) == (1, status, status)
        assert "\r" not in done.stderr  # no progress in a pipe
        return document["result"]

    demo = ROOT / "examples/demo.py"
    (finding, *_) = result("run", "--fail-on", "high", demo, status=3)["findings"]
    assert result("report", "freebench-out")["findings"][0] == finding
    assert result("replay", f"freebench-out/{finding['reproducer']}", status=3)["findings"][0]["kind"] == "overflow"
    assert result("compare", "freebench-out", "freebench-out")["appeared"] == []
    assert result("rescue", demo)["outcome"] == "rescued"
    assert result("advise", ROOT / "examples/lower.py")["modules"][0]["error"] > 0
    assert "absent" in result("report", "absent", status=2)["error"]


@pytest.mark.release
def test_a_long_step_shows_progress_on_a_terminal_and_not_in_a_pipe():
    Path("train.py").write_text(
        "import time, torch\nfor _ in range(12):\n    torch.ones(2).exp()\n    time.sleep(0.25)"
    )
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "freebench", "run", "train.py"]
    subprocess.run(arguments, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    shown = os.read(ours, 1 << 16).decode()
    assert re.search(r"checking this step: \d+ calls.*\r\x1b\[K\r.*freebench: no findings", shown, re.DOTALL)
    assert "checking" not in command("run", "train.py").stderr


def test_a_build_in_the_cache_serves_a_torch_that_the_package_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = _builds.cache(freebench.__version__) / "_torch_2_99"
    shutil.copytree(Path(native.__file__).parent, folder)
    program = (
        "import torch; torch.__version__ = '2.99.1+cpu'; from freebench._engine import native as n; print(n.__file__)"
    )
    assert Path(python("-c", program).stdout).parent == folder


def test_only_final_releases_share_a_build():
    same = {_builds.name_for(each) for each in ("2.12.0", "2.12.1+cu130", "2.12.1+cpu", "2.12.0+rocm7.1")}
    others = {_builds.name_for(each) for each in ("2.12.0a0+5aff392.nv26.5", "2.12.0.dev20260301+cpu", "2.13.0")}
    assert (len(same), len(others - same)) == (1, 3)
