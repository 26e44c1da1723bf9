"""Nothing of freebench's raises into the program, or changes what it does."""

import itertools
import random

import freebench
import numpy
import pytest
import torch
from helpers import python
from torch import nn

CALLS = 0


class Counted:
    calls = 0


def with_state(kind):
    """A function that changes some state, and gives a number that depends on it."""
    own, of_numpy, log, counter, calls = random.Random(0), numpy.random.default_rng(0), [], itertools.count(), 0

    def in_closure():
        nonlocal calls
        return (calls := calls + 1)

    def in_global():
        global CALLS
        return (CALLS := CALLS + 1)

    def in_class():
        Counted.calls += 1
        return Counted.calls

    return {
        "random": lambda: random.random(),
        "numpy": lambda: numpy.random.rand(),
        "own generator": lambda: own.random(),
        "own of numpy": lambda: of_numpy.random(),
        "list": lambda: log.append(1) or len(log),
        "count": lambda: next(counter),
        "bound": own.random,
        "iterator": iter(range(9)).__next__,
        "closure": in_closure,
        "global": in_global,
        "class": in_class,
    }[kind]


@pytest.mark.parametrize("perturb", ["shadow", "no_change"])
@pytest.mark.parametrize(
    "kind",
    [
        "random",
        "numpy",
        "own generator",
        "own of numpy",
        "list",
        "count",
        "bound",
        "iterator",
        "closure",
        "global",
        "class",
    ],
)
def test_a_custom_operator_with_state_in_python_runs_once(kind, perturb):
    def program(name):
        global CALLS
        random.seed(0), numpy.random.seed(0)
        CALLS = Counted.calls = 0
        draw = with_state(kind)

        @torch.library.custom_op(f"left_alone::{name}_{perturb}_{kind.replace(' ', '_')}", mutates_args=())
        def scaled(x: torch.Tensor) -> torch.Tensor:
            return x * draw()

        return [scaled(torch.ones(1)).item() for _ in range(3)]

    with freebench.watch(quiet=True, perturb=perturb) as run:
        watched = program("watched")
    assert watched == program("plain")
    assert (run.findings, run.coverage.skipped["side effects"]) == ([], 3)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return 2 * x

    @staticmethod
    def backward(_, gradient):
        return 2 * gradient


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("options", [{}, {"perturb": "add_noise"}, {"handler": "record", "level": "mix"}])
def test_compiled_autograd_gives_the_plain_gradient(options):
    def gradient():
        torch.compiler.reset()
        torch.manual_seed(0)
        model = nn.Linear(16, 4)
        loss = Twice.apply(model(torch.randn(2, 16))).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
            loss.backward()
        return model.weight.grad

    with freebench.watch(quiet=True, **options):
        watched = gradient()
    assert torch.equal(watched, gradient())


@pytest.fixture
def warmed_up(compiler):
    calls = []

    def backend(graph, _):
        return lambda *inputs: (calls.append(1), graph(*inputs))[1]

    function = torch.compile(lambda x: x.sin() + 1, backend=backend, dynamic=False, fullgraph=True)

    def compiled_calls(sizes):
        calls.clear()
        for size in sizes:
            function(torch.ones(size))
        return len(calls)

    assert compiled_calls(range(2, 8)) == 6
    return compiled_calls


def test_a_watch_uses_up_no_recompiles(warmed_up):
    with freebench.watch(quiet=True):
        assert warmed_up(range(2, 8)) == 6
    assert warmed_up(range(2, 10)) == 8


@pytest.mark.parametrize(
    "forbid",
    [
        lambda: torch.compiler.set_stance("fail_on_recompile"),
        lambda: torch.compiler.set_stance("eager_on_recompile"),
        lambda: torch._dynamo.config.patch(error_on_recompile=True),
    ],
)
def test_a_program_that_forbids_recompiles_stays_compiled(warmed_up, forbid):
    with forbid(), freebench.watch(quiet=True):
        assert warmed_up(range(2, 8)) == 6


def test_a_full_disk_under_tensorboard_is_one_warning():
    pytest.importorskip("tensorboard")
    script = """if True:
        import freebench, resource, torch
        with freebench.watch(quiet=True, tensorboard="board") as run:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
            for _ in range(50):
                kept = torch.ones(3).exp()
                run.step()"""
    done = python("-c", script)
    assert (done.returncode, done.stderr.count("tensorboard: cannot write"), "Traceback" in done.stderr) == (
        0,
        1,
        False,
    )
