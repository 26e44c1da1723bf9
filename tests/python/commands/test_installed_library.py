import os
import subprocess

import pytest
import torch
from helpers import ROOT


@pytest.mark.skipif("FREEBENCH_BUILD" not in os.environ, reason="needs the build folder, which `make test` names")
def test_a_cmake_project_finds_the_installed_library_and_runs_without_python(tmp_path):
    for step in (
        ["--install", os.environ["FREEBENCH_BUILD"], "--prefix", tmp_path / "prefix"],
        ["-S", ROOT / "examples/libtorch", "-B", "example", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}"],
        ["--build", "example"],
    ):
        subprocess.run(["cmake", *step], check=True)
    assert subprocess.check_output("example/example", text=True) == "overflow aten.pow.0.forward norm\n"
    assert ("libtorch_cuda.so" in subprocess.getoutput("ldd example/example")) == bool(torch.version.cuda)
    assert "python" not in {line.split()[0][3:9] for line in subprocess.getoutput("ldd example/example").splitlines()}
