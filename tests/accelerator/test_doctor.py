import os

import pytest
from helpers import ROOT, command


def doctor(*arguments):
    return command("doctor", *arguments, env=os.environ | {"PYTHONPATH": f"{ROOT / 'tests/accelerator'}:."})


def test_all_is_well_on_the_device(device):
    result = doctor("--device", device, *["--import", "simulated"] * device.startswith("sim"))
    assert (result.returncode, result.stdout.count("\n  ok "), result.stdout.count("times a plain one")) == (0, 10, 3)


@pytest.mark.usefixtures("sim")
def test_a_backend_with_a_wrong_kernel_fails(tmp_path):
    (tmp_path / "broken.py").write_text(
        "import simulated, torch\n"
        "library = torch.library.Library('aten', 'IMPL')\n"
        "library.impl('gelu', lambda x, **_: x * (1.702 * x).half().sigmoid().to(x.dtype) + x.itemsize, 'PrivateUse1')"
    )
    result = doctor("--import", "broken")
    assert result.returncode == 3
    assert "FAIL  float32: a healthy model is not quiet" in result.stdout
    assert "aten.gelu" in result.stdout


def test_an_unknown_device_is_refused_with_the_way_out():
    result = doctor("--device", "abacus")
    assert result.returncode == 2
    assert "device: cannot use 'abacus'" in result.stderr
    assert "--import" in result.stderr
