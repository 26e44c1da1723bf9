"""Without any one of torch's private names, the program runs, with one warning and a count."""

import importlib
import sys
import warnings

import freebench
import pytest
import torch
from freebench._core import _torch
from freebench._core.markers import stack_markers
from helpers import overflowing
from torch import nn

FOR_WATCH = [name for name, each in _torch.NAMES.items() if each.is_for_watch]


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return 2 * x

    @staticmethod
    def backward(_, gradient):
        return 2 * gradient


def program():
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    Twice.apply(model(torch.ones(4))).sum().backward()
    optimizer.step()
    torch.save(model.weight.detach(), "weight.pt")
    return model.weight.tolist(), overflowing().square().sum().item()


def watched(**options):
    plain = program()
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always", freebench.FreebenchWarning)
        with freebench.watch(quiet=True, **options) as run:
            assert program() == plain
    return run, [str(each.message) for each in given if each.category is freebench.FreebenchWarning]


@pytest.fixture(autouse=True)
def _imported():
    for each in _torch.NAMES.values():
        pytest.importorskip(each.module)
    yield
    stack_markers.cache_clear()


def test_this_torch_has_them_all():
    assert [name for name in _torch.NAMES if _torch.find(name) is None] == []


def without(owner, missing):
    """torch needs most of these names itself, so only freebench's look-ups miss one."""

    class Without:
        def __getattribute__(self, name):
            if name == missing:
                raise AttributeError(name)
            return getattr(owner, name)

    return Without()


@pytest.mark.parametrize("name", FOR_WATCH)
def test_a_name_that_is_gone(name, monkeypatch):
    owner = _torch._owner
    monkeypatch.setattr(
        _torch, "_owner", lambda each: without(owner(each), name.rpartition(".")[2]) if each == name else owner(each)
    )
    stack_markers.cache_clear()
    run, given = watched()
    assert [name in each for each in given] == [True]
    assert [(name in what, count) for what, count in run.coverage.unseen.items()] == [(True, 1)]
    assert [each.kind for each in run.findings] == ["overflow"]


def test_a_function_with_a_new_parameter_is_left_alone(monkeypatch):
    graph = importlib.import_module("torch._inductor.output_code").CompiledFxGraph
    monkeypatch.setattr(graph, "__call__", lambda self, inputs, stream: stream)
    with pytest.warns(freebench.FreebenchWarning, match="compiled regions"), freebench.watch(quiet=True):
        assert graph.__call__(None, [], stream=1) == 1


def test_a_module_that_was_renamed_is_noticed(monkeypatch):
    monkeypatch.setitem(_torch.NAMES, "get_donated_idxs", _torch.Private("torch._inductor.renamed", "compiled regions"))
    assert "torch._inductor.renamed" not in sys.modules
    run, given = watched()
    assert (len(given), len(run.coverage.unseen)) == (1, 1)
