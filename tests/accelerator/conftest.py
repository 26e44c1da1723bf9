"""These run on the simulated accelerator. With FREEBENCH_TEST_DEVICE=cuda, those that ask for `device` run there."""

import os

import pytest
import torch

REAL = os.environ.get("FREEBENCH_TEST_DEVICE")
if not REAL:
    import simulated


@pytest.fixture(autouse=True)
def _seeded_and_unharmed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if REAL:
        yield
        return
    with simulated.counting() as counts:
        yield
    assert [name for name in simulated.HARMS if counts[name]] == []


@pytest.fixture
def device():
    return REAL or simulated.PLAIN


@pytest.fixture
def sim():
    return pytest.skip("needs the simulated accelerator's counters") if REAL else simulated


@pytest.fixture
def _tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def _told_of_captures():
    if not hasattr(torch.Stream, "is_capturing"):
        pytest.skip("this torch cannot ask a backend about capture")
