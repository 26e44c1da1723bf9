"""A seeded slice of `make sweep`, in a process of its own: importing the catalogues changes torch's settings."""

import re

import pytest
from helpers import ROOT, python


@pytest.mark.release
def test_a_slice_of_pytorchs_catalogues_runs_unchanged_under_every_layer():
    result = python(ROOT / "tests/python/support/catalogues.py", 7, 20)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    assert int(re.search(r"(\d+) cases, 0 differences", result.stdout)[1]) > 400
    assert float(re.search(r"([\d.]+)% of the floating calls", result.stdout)[1]) > 90
