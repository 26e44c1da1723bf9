"""The newest wheel in dist/, in a new environment that has the checkout's torch and no compiler."""

import json
import pathlib
import re
import subprocess
import sys
import sysconfig
import tarfile
import venv

import pytest
from helpers import ROOT


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    wheel = max((ROOT / "dist").glob("*manylinux*.whl"), key=lambda each: each.stat().st_mtime)
    venv.create(home)
    subprocess.run([sys.executable, "-m", "pip", "--python", home, "install", "--no-deps", wheel], check=True)
    # Path files are not followed further, so the checkout's editable freebench stays out.
    (packages,) = home.glob("lib/*/site-packages")
    torchs = pathlib.Path(pytest.importorskip("torch").__file__).parents[1]
    (packages / "dependencies.pth").write_text(f"{sysconfig.get_path('purelib')}\n{torchs}\n")
    return home


def run(home, *command):
    environment = {"PATH": str(home / "bin"), "HOME": str(home)}
    return subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, check=True).stdout


def test_the_demo_finds_its_fault(home):
    report = json.loads(run(home, "freebench", "run", "--json", ROOT / "examples/demo.py"))["result"]
    assert report["findings"][0]["kind"] == "overflow"


def test_the_doctor_is_content(home):
    assert "All is well." in run(home, "freebench", "doctor")


def test_it_loads_its_own_engine_and_no_yaml_library(home):
    maps = run(home, "python", "-c", "from freebench import watch; print(open('/proc/self/maps').read())")
    libraries = {pathlib.Path(each) for each in re.findall(r"/\S*lib(?:freebench|yaml-cpp)\S*", maps)}
    assert [(each.name, each.is_relative_to(home)) for each in libraries] == [("libfreebench.so", True)]


def test_it_holds_all_that_another_build_needs(home):
    with tarfile.open(next(home.rglob("_source.tar.gz"))) as archive:
        held = set(archive.getnames())
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).split()
    is_not_built = re.compile(r"\.|Makefile|CHANGELOG|mkdocs|(tests|bench|docs|examples)/").match
    assert {each for each in tracked if not is_not_built(each)} <= held
