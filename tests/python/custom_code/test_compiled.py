"""Regions that inductor has compiled. Each graph costs seconds, so they are few and small."""

import copy
from pathlib import Path

import freebench
import pytest
import torch
import torch._inductor.config
from helpers import assert_same_bits, line_of, overflowing, python
from torch import nn
from torch._dynamo.utils import counters

pytestmark = pytest.mark.usefixtures("compiler")


class Awkward(nn.Module):
    """It has dropout, updates its buffers, breaks its graph and saves what backward may overwrite."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4)

    def forward(self, x):
        x = nn.functional.dropout(self.norm(self.first(x)).tanh(), 0.25)
        torch._dynamo.graph_break()
        return self.last(x).square().mean()


def train(steps=3):
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    model = Awkward()
    compiled, optimizer = torch.compile(model, dynamic=True), torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = compiled(torch.randn(32 + step, 8))
        loss.backward()
        optimizer.step()
    graphs = torch.tensor(counters["stats"]["unique_graphs"])
    return {**model.state_dict(), "random": torch.get_rng_state(), "graphs": graphs}


@pytest.mark.parametrize(
    "options",
    [{}, {"perturb": "improve_precision"}, {"perturb": "no_change"}, {"steps": "1"}, {"budget": "1%"}],
    ids=str,
)
def test_the_run_is_the_compiled_one_and_compiles_no_more_often(options):
    plain = train()
    with freebench.watch(**options) as run:
        watched = train()
    assert_same_bits(watched, plain)
    assert (run.findings, run.coverage.failed) == ([], {})
    assert not any(reason.startswith("compiled") for reason in run.coverage.unseen)
    assert {"compiled.region", "compiled.backward"} <= {
        each["api"] for each in run._report()["apis"] if each["checked"]
    }


def test_a_region_is_checked_whatever_layout_the_compiler_chooses():
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Flatten(), nn.Linear(32 * 16, 2))
    with freebench.watch(model) as run:
        torch.compile(model)(torch.randn(2, 8, 8, 8)).square().sum().backward()
    assert run.coverage.unseen == {}
    assert 0 < run.accuracy[0].gradient_error < 1e-5


def test_the_stated_error_is_that_of_the_compiled_gradients():
    model, x = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 4)), torch.randn(64, 32)
    exact = copy.deepcopy(model).double()
    exact(x.double()).square().mean().backward()
    with freebench.watch(model) as run:
        with torch.autocast("cpu", torch.bfloat16):
            y = torch.compile(model)(x)
        y.float().square().mean().backward()
    got, true = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (model, exact))
    assert run.accuracy[0].gradient_error == pytest.approx(float((got - true).norm() / true.norm()), rel=0.02)


def variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2  # culprit


def distances(x):
    return (x[:, None] - x).square().sum(-1).sqrt()  # culprit


def places(run):
    return [(each.kind, each.stage, Path(each.file).name, each.line) for each in run.findings]


def test_a_fault_in_the_source_is_named_at_its_line_also_from_a_warm_cache():
    for _ in range(2):
        torch._dynamo.reset()
        counters.clear()
        with freebench.watch() as run:
            _kept = torch.compile(variance)(1000 + torch.randn(16, 64))
        assert places(run) == [("cancellation", "forward", "test_compiled.py", line_of(variance))]
    assert counters["inductor"]["fxgraph_cache_hit"] == 1


def test_a_fault_in_backward_has_its_forwards_line():
    x = torch.randn(8, 4, requires_grad=True)
    with freebench.watch() as run:
        torch.compile(distances)(x).sum().backward()
    assert places(run) == [("nan", "backward", "test_compiled.py", line_of(distances))]


def root_mean_square(x):
    return (x * x).mean().sqrt()


def test_fusion_that_is_more_accurate_than_eager_is_no_finding():
    x = overflowing()
    assert root_mean_square(x).isinf()
    with freebench.watch() as run:
        assert torch.compile(root_mean_square)(x).item() == pytest.approx(300 / 2**0.5, rel=1e-3)
    assert run.findings == []


def test_fix_mode_gives_the_wide_result():
    x = 1000 + torch.randn(16, 64)
    with freebench.watch(handler="fix"):
        fixed = torch.compile(variance)(x)
    torch.testing.assert_close(fixed, x.double().var(-1, correction=0).float())


def test_a_filter_chooses_lines_within_a_region():
    for line, kinds in (line_of(variance), ["cancellation"]), (line_of(root_mean_square, "sqrt()"), []):
        with freebench.watch(lines=f"test_compiled.py:{line}") as run:
            _kept = torch.compile(variance)(1000 + torch.randn(16, 64)), root_mean_square(torch.ones(3))
        assert [each.kind for each in run.findings] == kinds


def test_what_cannot_be_checked_is_counted():
    @torch.library.custom_op("compiled_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)
    with freebench.watch() as run:
        torch.compile(lambda x: twice(x).sin())(torch.ones(4))
    assert run.coverage.unseen == {"compiled regions with other operators": 1}
    assert "1 compiled regions with other operators" in run.summary()


def rate(x):
    scaled = x.abs() * 3
    area = scaled.relu()  # culprit
    return (area / scaled).sum(-1)


def test_a_fault_of_the_compiler_is_narrowed_to_its_node_and_written_as_a_script():
    x = 1 + torch.rand(8, 64)
    plant_wrong_relu = torch._inductor.config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})
    with plant_wrong_relu, freebench.watch() as run:
        torch.compile(rate)(x).tolist()
    (finding,) = run.findings
    assert (finding.kind, finding.line) == ("compiler", line_of(rate))
    assert "It shows in aten.relu.default, compiled alone." in finding.evidence
    script = Path("freebench-out", finding.reproducer)
    assert "freebench" not in script.read_text()
    eager, compiled = (float(line.split()[-1]) for line in python(script).stdout.splitlines())
    assert eager < 1e-6 < 0.01 < compiled


def test_a_cuda_graphs_warm_up_makes_no_twin_and_a_mode_sees_no_rehearsal(monkeypatch):
    class Seen(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    def under_mode(compiled, inputs):
        with Seen():
            return call(compiled, inputs)

    x, seen = torch.randn(32, 32).bfloat16(), []
    product, graph = torch.compile(lambda x: (x @ x).sin()), torch._inductor.output_code.CompiledFxGraph
    with freebench.watch() as run:
        product(x)
        before, call = run.coverage.checked, graph.__call__
        with monkeypatch.context() as patches:
            patches.setattr(graph, "__call__", under_mode)
            product(x)
        assert (run.coverage.checked > before, torch.ops.aten.sin.default in seen) == (True, False)
        before = run.coverage.checked
        monkeypatch.setattr("freebench._capture.compiled.regions._is_cuda_graph", lambda _: True)
        product(x)
    assert (run.coverage.checked, run.coverage.unseen) == (before, {"compiled regions that are CUDA graphs": 1})
