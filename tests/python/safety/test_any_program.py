"""Compilers, transforms, unusual tensors, threads and workers: the run is unchanged, and coverage is honest."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import freebench
import pytest
import torch
from helpers import command, line_of, overflowing, same_bits
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

WAYS = [{}, {"perturb": "no_change"}, {"handler": "record", "level": "mix"}]
ways = pytest.mark.parametrize("options", WAYS, ids=["shadow", "layer", "record"])


def faulty(x):
    return (x * x).float().mean()  # culprit


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 1))


def trained(model, optimizer_step=lambda step: step):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = optimizer_step(optimizer.step)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(32, 8)).square().mean().backward()
        step()
    return torch.cat([each.detach().flatten() for each in model.parameters()])


@ways
@pytest.mark.usefixtures("compiler")
def test_compiled_code_runs_unchanged(options):
    def work():
        return trained(torch.compile(mlp(), fullgraph=True), lambda step: torch.compile(step, backend="eager"))

    plain = work()
    torch._dynamo.reset()
    with freebench.watch(**options) as run:
        watched = work()
    assert same_bits(watched, plain)
    assert (run.findings, run.coverage.failed, run._report()["steps"]) == ([], {}, 3)


@pytest.mark.usefixtures("compiler")
def test_the_option_eager_turns_the_compiler_off():
    compiled = torch.compile(faulty)
    with freebench.watch(eager=True) as run:
        compiled(overflowing()).item()
    assert [(each.kind, each.line) for each in run.findings] == [("overflow", line_of(faulty))]
    assert run.coverage.unseen == {}
    assert torch.compile(lambda _: torch.compiler.is_compiling(), backend="eager")(torch.ones(1))


@ways
@pytest.mark.usefixtures("compiler")
def test_higher_order_operators_run_unchanged(options):
    def work():
        torch.manual_seed(0)
        x = torch.randn(1, 1, 8, 16)
        chosen = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
        return flex_attention(chosen, x, x)

    with freebench.watch(**options) as run:
        watched = work()
    assert same_bits(watched, work())
    assert (run.findings, run.coverage.failed) == ([], {})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_checked():
    script = getattr(torch.jit, "script", None) or torch.jit._script.script
    with freebench.watch() as run:
        watched = trained(script(mlp()))
        script(faulty)(overflowing()).item()
    assert same_bits(watched, trained(script(mlp())))
    assert [each.kind for each in run.findings] == ["overflow"]


def nested():
    return torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)


UNUSUAL = {
    "vmap": (
        lambda: torch.func.vmap(torch.func.grad(lambda x: x.sin().sum()))(torch.rand(3, 4)),
        None,
    ),
    "jvp": (lambda: torch.func.jvp(torch.exp, (torch.rand(3),), (torch.ones(3),))[1], None),
    "functionalize": (
        lambda: torch.func.functionalize(lambda x: x.clone().mul_(2))(torch.rand(3)),
        None,
    ),
    "sparse": (lambda: torch.eye(3).to_sparse().mul(2) @ torch.rand(3, 2), "sparse or nested"),
    "nested": (
        lambda: torch.nested.nested_tensor([torch.rand(2), torch.rand(1)]).mul(2).unbind()[0],
        "sparse or nested",
    ),
    "quantized": (
        lambda: torch.quantize_per_tensor(torch.rand(4), 0.1, 0, torch.quint8).dequantize(),
        "sparse or nested",
    ),
    "meta": (lambda: torch.tensor(torch.ones(3, 2, device="meta").exp().shape), "no data"),
    "complex": (lambda: torch.linalg.eig(torch.rand(3, 3, dtype=torch.complex64))[1].abs(), "complex"),
    "empty": (lambda: torch.rand(0, 3).exp().sum(0), None),
    "jagged": (lambda: nested().exp().values(), None),
    "subclass": (lambda: TwoTensor(torch.rand(3), torch.rand(3)).exp().b, None),
}


@ways
@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.filterwarnings("ignore:.*(nested|quantiz|torch.jit)")
def test_unusual_tensors_and_transforms_pass_and_are_counted(name, options):
    function, reason = UNUSUAL[name]
    plain = function()
    torch.manual_seed(0)
    with freebench.watch(**options) as run:
        watched = function()
    assert same_bits(watched, plain)
    assert (run.findings, run.coverage.failed) == ([], {})
    is_skipped = reason and options.get("handler") != "record"  # a record lists every call, with or without values
    assert (run.coverage.skipped.get(reason, 0) if is_skipped else run.coverage.checked) > 0


@pytest.mark.parametrize("options", [{}, {"perturb": "improve_precision"}])
def test_a_fault_within_a_subclass_is_found(options):
    with freebench.watch(**options) as run:
        kept = faulty(TwoTensor(torch.ones(2).half(), overflowing()))
    assert kept.b.isinf()
    assert [(each.kind, each.api.split(".")[1]) for each in run.findings] == [("overflow", "mul")]


@ways
def test_threads_that_the_program_starts_train_unchanged(options):
    x, first = torch.randn(32, 8), mlp()

    def work(_):
        model = copy.deepcopy(first)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(20):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            loss.tolist()
        return model[0].weight

    with freebench.watch(**options) as run, ThreadPoolExecutor(4) as pool:
        weights = list(pool.map(work, range(4)))
    assert all(same_bits(each, work(0)) for each in weights)
    assert (run.findings, run.coverage.failed) == ([], {})
    assert run.coverage.checked > 4 * 20 * 6


def test_a_fault_on_such_a_thread_is_found_and_a_profiler_keeps_working():
    events = []
    threading.setprofile(lambda *event: events.append(event[1]))
    try:
        with freebench.watch() as run, ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: faulty(overflowing()).item()).result()
    finally:
        threading.setprofile(None)
    assert [each.line for each in run.findings] == [line_of(faulty)]
    assert events.count("return") > 2


LOADER = """
import torch

class Data(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): return torch.full((2,), index).float().exp()

if __name__ == "__main__":
    for context in ("fork", "spawn"):
        loader = torch.utils.data.DataLoader(Data(), 4, num_workers=1, multiprocessing_context=context)
        print(round(sum(batch.log().sum().item() for batch in loader)))
"""


def test_workers_of_a_data_loader_run_unwatched_and_are_counted():
    Path("train.py").write_text(LOADER)
    result = command("run", "train.py", timeout=300)
    assert result.stdout.split() == ["56", "56"]
    assert "not seen: 2 child processes" in result.stderr


def test_inference_mode_is_checked_and_steps_may_end_within_it():
    with freebench.watch(steps=[0, 2]) as run:
        for _ in range(3):
            with torch.inference_mode():
                faulty(overflowing()).item()
                run.step()
    assert [each.count for each in run.findings] == [2]


def test_a_nested_watch_takes_the_calls_and_gives_them_back():
    with freebench.watch(steps=[0, 3]) as outer:
        outer.step()
        with freebench.watch() as inner:
            outer.step()
            faulty(overflowing()).item()
        outer.step()
        overflowing().exp().sum().item()
    assert [[each.api for each in run.findings] for run in (inner, outer)] == [
        ["aten.mul.0.forward"],
        ["aten.exp.0.forward"],
    ]


@ways
@pytest.mark.parametrize("is_outside", [False, True])
def test_a_users_dispatch_mode_sees_the_same_calls(options, is_outside):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **kwargs or {})

    calls = []
    with Log():
        plain = trained(mlp())
    expected, calls = calls, []
    first, second = (Log(), freebench.watch(**options))[:: 1 if is_outside else -1]
    with first, second:
        watched = trained(mlp())
    assert same_bits(watched, plain)
    assert calls == expected
