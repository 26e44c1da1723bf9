import os
import re
from pathlib import Path

import pytest
from freebench._cli import main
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
