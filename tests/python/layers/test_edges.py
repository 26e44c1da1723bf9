"""Interrupts, streams, other threads' random numbers, the compiler's limit, and where steps end."""

import io
import queue
import signal
import sys
import threading
from pathlib import Path

import freebench
import pytest
import torch
from helpers import overflowing, read_report


def raising(error):
    def raise_it(*_):
        raise error

    return raise_it


@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), SystemExit(7)])
def test_an_interrupt_in_a_users_layer_reaches_the_program(error, stage):
    freebench.register_layer("interrupted", raising(error))
    with pytest.raises(type(error)) as caught, freebench.watch(perturb="interrupted", stage=stage) as run:
        torch.ones(4, requires_grad=True).exp().sum().backward()
    assert caught.value is error
    assert (run.coverage.failed, run.coverage.skipped["interrupted"] > 0) == ({}, True)


@pytest.mark.parametrize("perturb", ["shadow", "no_change"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_signal_within_a_second_run_is_handled_once_and_its_exception_arrives(error, perturb):
    runs, handled = queue.SimpleQueue(), []  # an operator that changes a list is not run again

    @torch.library.custom_op(f"edges::{error.__name__}_{perturb}", mutates_args=())
    def slow(x: torch.Tensor) -> torch.Tensor:
        runs.put(x.dtype)
        if runs.qsize() == 2:
            signal.raise_signal(signal.SIGUSR1)
        return x * 2

    previous = signal.signal(signal.SIGUSR1, lambda *_: (handled.append(1), raising(error)()))
    with pytest.raises(error), freebench.watch(perturb=perturb):
        slow(torch.ones(4))
    signal.signal(signal.SIGUSR1, previous)
    assert handled == [1]


def closed():
    stream = io.StringIO()
    stream.close()
    return stream


@pytest.mark.parametrize("name", ["stdout", "stderr"])
@pytest.mark.parametrize("make", [closed, lambda: None, lambda: io.TextIOWrapper(io.BytesIO(), "ascii")])
@pytest.mark.filterwarnings("always")
def test_nothing_is_raised_for_a_stream_that_cannot_be_written(name, make, monkeypatch):
    monkeypatch.setattr(sys, name, make())
    with freebench.watch(out="résumé", ops="mul,né") as run:
        _kept = overflowing() * 300
    monkeypatch.undo()
    assert len(run.findings) == 1


def test_an_empty_config_is_said_to_be_empty():
    Path("options.yaml").write_text("# steps: 0\n")
    with pytest.warns(freebench.FreebenchWarning, match="'options.yaml' is empty"):
        freebench.watch(config="options.yaml")


@torch.library.custom_op("edges::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand(x.shape, dtype=torch.float32)


def seeding(x):
    torch.manual_seed(5)
    return x + 1e-7 * torch.rand_like(x)


def test_a_layer_that_seeds_leaves_the_stream_alone():
    freebench.register_layer("seeding", seeding)
    state = torch.get_rng_state()
    with freebench.watch(perturb="seeding") as run:
        torch.ones(4).exp()
    assert (torch.equal(torch.get_rng_state(), state), run.coverage.checked) == (True, 1)


@pytest.mark.parametrize("perturb", ["shadow", "no_change", "shaking"])
@pytest.mark.parametrize("work", [noisy, torch.nn.functional.dropout, lambda x: torch.native_dropout(x, 0.5, True)[0]])
def test_another_thread_never_gets_a_number_twice(work, perturb):
    freebench.register_layer("shaking", lambda x: x + 1e-7 * torch.rand_like(x))
    drawn, done = [], threading.Event()

    def load():
        while not done.is_set():
            drawn.append(int(torch.randint(2**62, ())))

    loader = threading.Thread(target=load)
    loader.start()
    with freebench.watch(perturb=perturb) as run:
        kept = [work(torch.ones(20_000)) for _ in range(30)]
    done.set()
    loader.join()
    assert len(set(drawn)) == len(drawn) > len(kept)
    assert (run.findings, run.coverage.failed) == ([], {})


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(("options", "first"), [({"steps": 0}, 0), ({"steps": "0,3"}, 2), ({"budget": "5%"}, 0)])
def test_leaving_steps_out_compiles_nothing_twice(options, first):
    graphs = []
    with freebench.watch(**options) as run:
        for step in range(5):
            if step == first:
                compiled = torch.compile(
                    lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
                )
            for size in range(2, 8) if step >= first else ():
                compiled(torch.ones(size))
            run.step()
    assert len(graphs) == 6


def sgd(weight=None):
    return torch.optim.SGD([torch.nn.Parameter(torch.ones(2)) if weight is None else weight])


class Wrapping(torch.optim.Optimizer):
    def __init__(self, *inner):
        super().__init__([group for each in inner for group in each.param_groups], {})
        self.inner = inner

    def step(self):
        for each in self.inner:
            each.step()


class Derived(torch.optim.SGD):
    def step(self):
        super().step()


WEIGHT = torch.nn.Parameter(torch.ones(2))
LOOPS = {
    "one within another": lambda: [[Wrapping(Wrapping(sgd(), sgd()))]] * 5,
    "a subclass": lambda: [[Derived(sgd().param_groups)]] * 5,
    "two that take turns": lambda: [[sgd(), sgd()]] * 5,
    "a new one each time": lambda: [[sgd(WEIGHT)] for _ in range(5)],
    "one model after another": lambda: [[sgd()]] * 2 + [[sgd()]] * 3,
    "the second stops": lambda: [both := [sgd(), sgd()], both] + [both[:1]] * 3,
}


@pytest.mark.parametrize("name", LOOPS)
def test_steps_are_the_programs_iterations(name):
    iterations = LOOPS[name]()
    with freebench.watch():
        for optimizers in iterations:
            for optimizer in optimizers:
                optimizer.step()
    assert read_report()["steps"] == 5


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_has_its_number(fused):
    weight, step_of_scaler = torch.nn.Parameter(torch.ones(4)), torch.amp.GradScaler.step
    optimizer, scaler = torch.optim.SGD([weight], fused=fused), torch.amp.GradScaler("cpu", init_scale=2.0**18)
    with freebench.watch(steps=[4], ops="pow") as run:
        for step in range(6):
            scaler.scale(weight.half().float().sum()).backward()
            (overflowing() ** 2).tolist() if step == 4 else None
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert (scaler.get_scale(), read_report()["steps"], run.findings[0].step) == (2.0**15, 6, 4)
    assert torch.amp.GradScaler.step is step_of_scaler


@pytest.mark.parametrize("earlier", [[1e4], [1e4, 1], [1, 1, 1e4], [1, 1e4, 1]])
def test_large_steps_do_not_hide_a_later_fault(earlier):
    with freebench.watch() as run:
        for scale, offset in [*((each, 0) for each in earlier), (1, 3000)]:
            x = offset + scale * torch.randn(256, 64)
            ((x * x).mean(0) - x.mean(0) ** 2).tolist()
            run.step()
    assert [(each.kind, each.step) for each in run.findings] == [("cancellation", len(earlier))]
