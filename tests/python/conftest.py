import functools
import os
import warnings

import freebench
import pytest
import torch

os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # or the threads of a child spin on the core that another test needs
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def _seeded_in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def compiler():
    """For a test that compiles: coverage counts the graphs of the whole process."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", module="torch")
        yield
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


@pytest.fixture
def watch():
    """freebench.watch, running one operator at a time in forward and judging by msprobe's rule."""
    return functools.partial(freebench.watch, perturb="improve_precision", stage="forward", criterion="ratio")
