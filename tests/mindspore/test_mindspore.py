"""These need the extra `mindspore`, whose NumPy is older than the other tests'. `make test-mindspore` runs them."""

import csv
import json
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
from freebench import compat
from freebench._cli import main
from freebench.mindspore import MsprobeInitStep, MsprobeStep, PrecisionDebugger, seed_all, watch
from helpers import line_of, read_report
from mindspore import mint, nn, ops

X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seed_all(0)
    yield
    compat._finish()


class Net(nn.Cell):
    def __init__(self, slope=0.1):
        super().__init__()
        self.first, self.last, self.slope = nn.Dense(16, 16), nn.Dense(16, 4), slope
        chance = np.random.default_rng(1)
        for each in self.trainable_params():
            each.set_data(ms.Tensor(chance.normal(size=each.shape).astype(np.float32) / 4))

    def construct(self, x):
        hidden = ops.leaky_relu(self.first(x), self.slope)
        return self.last(ops.tanh(hidden) + hidden)


class Port(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.first, self.last = torch.nn.Linear(16, 16), torch.nn.Linear(16, 4)
        self.load_state_dict({each.name: torch.tensor(each.asnumpy()) for each in net.trainable_params()})

    def forward(self, x):
        hidden = torch.nn.functional.leaky_relu(self.first(x), 0.1)
        return self.last(torch.tanh(hidden) + hidden)


class Norm(nn.Cell):
    def __init__(self):
        super().__init__()
        self.gain = ms.Parameter(ms.Tensor(np.ones(16, np.float16)), "gain")

    def construct(self, x):
        x = x * self.gain
        squares = ops.square(x)  # culprit
        return x / ops.sqrt(squares.mean(-1, True))


def debugger(task, level="L1", **section):
    Path("config.json").write_text(json.dumps({"task": task, "dump_path": "dump", "level": level, task: section}))
    return PrecisionDebugger("config.json")


def gradients_of(net, x):
    return ms.value_and_grad(lambda x: mint.square(net(x)).mean(), None, net.trainable_params())(x)


def recorded(file="dump.json", step=0):
    return json.loads(Path(f"dump/step{step}/rank", file).read_text())["data"]


def flagged():
    with Path("dump/free_benchmark.csv").open() as stream:
        return list(csv.DictReader(stream))


def train(probe=None):
    """With dropout, running statistics, a write in place and a compiled optimizer. Returns all of its bits."""
    seed_all(3)
    net = nn.SequentialCell(Net(), nn.BatchNorm1d(4), nn.Dropout(p=0.3)).set_train()
    optimizer, seen = nn.Adam(net.trainable_params(), 0.01), []
    for _ in range(3):
        if probe:
            probe.start(net)
        x = ms.Tensor(X) + ops.randn_like(ms.Tensor(X), seed=5)
        x[0] *= 2
        loss, gradients = gradients_of(net, x)
        optimizer(gradients)
        if probe:
            probe.stop()
            probe.step()
        seen += [loss, *gradients]
    return [each.asnumpy().tobytes() for each in (*seen, *net.get_parameters(), ms.get_rng_state())]


@pytest.mark.parametrize(
    ("task", "section"),
    [
        ("free_benchmark", {"pert_mode": "add_noise"}),
        ("free_benchmark", {"pert_mode": "add_noise", "fuzz_stage": "backward"}),
        ("tensor", {}),
    ],
)
def test_training_under_the_debugger_is_bit_identical(task, section):
    assert train(debugger(task, "mix", **section)) == train()
    compat._finish()
    report = read_report("dump")
    assert (report["findings"], report["warnings"], report["steps"]) == ([], [], 3)
    assert report["coverage"]["checked"] >= 30


def test_training_under_the_shadow_is_bit_identical_and_quiet():
    original = ops.tanh, nn.Cell.__call__, ms.Tensor.__add__
    with watch() as run:
        watched = train()
    assert watched == train()
    assert (run.findings, read_report()["steps"]) == ([], 3)
    assert run.coverage.checked >= 30
    assert run.coverage.unseen["MindSpore graphs"] >= 3
    assert (ops.tanh, nn.Cell.__call__, ms.Tensor.__add__) == original


def test_an_overflow_is_named_at_its_line_and_fix_mends_it():
    x, net = (200 * X).astype(np.float16), nn.SequentialCell(Norm())
    wide = torch.tensor(x).double(), torch.ones(16, dtype=torch.float64, requires_grad=True)
    expected = torch.nn.functional.rms_norm(wide[0] * wide[1], [16])
    expected[:, 0].sum().backward()
    step = ms.value_and_grad(lambda x: (net(x)[:, 0].sum(), net(x)), None, net.trainable_params(), has_aux=True)
    with watch(net) as run:
        (_, output), _ = step(ms.Tensor(x))
    assert not np.allclose(output.asnumpy(), expected.detach(), atol=0.5)
    assert [(each.kind, each.file, each.line, each.module) for each in run.findings] == [
        ("overflow", __file__, line_of(Norm), "0")
    ]
    with watch(net, handler="fix"):
        (_, output), (gradient,) = step(ms.Tensor(x))
    assert output.dtype == gradient.dtype == ms.float16
    np.testing.assert_allclose(output.asnumpy(), expected.detach(), atol=2e-3)
    np.testing.assert_allclose(gradient.asnumpy(), wide[1].grad, atol=1e-2)


@pytest.mark.parametrize("handler", ["check", "fix"])
def test_free_benchmark_flags_a_function_that_overflows_within_and_fixes_it(handler):
    x = ms.Tensor((200 * X).astype(np.float16))
    probe = debugger(
        "free_benchmark", pert_mode="improve_precision", handler_type=handler, list=["mindspore.ops.cosine_similarity"]
    )
    probe.start()
    similarity = ops.cosine_similarity(x, x * 0.5)
    probe.stop()
    assert np.allclose(similarity.asnumpy(), 1) == (handler == "fix")
    if handler == "check":
        assert [(row["api_name"], row["dtype"], row["shape"]) for row in flagged()] == [
            ("Functional.cosine_similarity.0.forward", "Float16", "(8,)")
        ]


@pytest.mark.parametrize(("size", "names"), [(0.3, []), (4, ["Functional.tanh.0.backward"])])
def test_free_benchmark_checks_backward(size, names):
    """In float16, 1 - tanh(4)² keeps one digit."""
    probe = debugger(
        "free_benchmark", pert_mode="improve_precision", fuzz_stage="backward", list=["mindspore.ops.tanh"]
    )
    probe.start()
    ms.grad(lambda x: ops.tanh(x).sum())(ms.Tensor(np.full(8, size, np.float16)))
    probe.stop()
    compat._finish()
    assert read_report("dump")["coverage"]["checked"] == 1
    assert [row["api_name"] for row in (flagged() if Path("dump/free_benchmark.csv").exists() else [])] == names


def test_a_dump_has_the_values_and_gradients_of_apis_and_cells():
    net, probe = Net(), debugger("tensor", "mix")
    probe.start(net)
    _, gradients = gradients_of(net, ms.Tensor(X))
    probe.stop()
    probe.step()
    port, x = Port(net), torch.tensor(X)
    hidden = torch.nn.functional.leaky_relu(port.first(x), 0.1)
    squashed = hidden.tanh()
    of_hidden, of_squashed = torch.autograd.grad(port.last(squashed + hidden).square().mean(), [hidden, squashed])
    data = recorded()

    def values(entry):
        return np.load(f"dump/step0/rank/dump_tensor_data/{entry['data_name']}")

    for entry, expected in (
        (data["Functional.tanh.0.forward"]["output"][0], squashed.detach()),
        (data["Functional.tanh.0.backward"]["input"][0], of_squashed),
        (data["Functional.tanh.0.backward"]["output"][0], of_hidden - of_squashed),
        (data["Cell.last.Dense.backward.0"]["output"][0], of_squashed),
        (data["Cell.first.Dense.parameters_grad.0"]["weight"][0], gradients[0].asnumpy()),
    ):
        np.testing.assert_allclose(values(entry), expected, atol=1e-6)
        assert (entry["type"], entry["dtype"]) == ("mindspore.Tensor", "Float32")
    assert recorded_parent("Primitive.MatMul.0.forward") == "Cell.first.Dense.forward.0"


def recorded_parent(name):
    return json.loads(Path("dump/step0/rank/construct.json").read_text())[name]


@pytest.mark.parametrize(("slope", "verdict"), [(0.1, None), (0.2, "the runs part at Functional.leaky_relu.0.forward")])
def test_compare_names_a_planted_difference_from_the_pytorch_port(capsys, slope, verdict):
    net, probe = Net(slope), debugger("tensor", "mix")
    probe.start(net)
    gradients_of(net, ms.Tensor(X))
    probe.stop()
    port, x = Port(net), torch.tensor(X)
    probe = compat.PrecisionDebugger("config.json", dump_path="port")
    probe.start(port)
    port(x).square().mean().backward()
    compat._finish()
    main(["compare", "dump", "port", "--json"])
    result = json.loads(capsys.readouterr().out)["result"]
    assert result["calls"]["paired"] >= 12
    if verdict:
        assert result["verdict"] == verdict
    else:
        assert [each["call"] for each in result["events"] if each["kind"] != "slight"] == []


def test_save_keeps_a_value_and_its_gradient():
    probe = debugger("statistics", "debug")

    def loss(x):
        probe.save({"twice": (y := x * 2)}, "y")
        return (y * 3).sum()

    probe.set_init_step(7)
    ms.grad(loss)(ms.Tensor(X))
    probe.step()
    data = recorded("debug.json", 7)
    assert (data["y.0.debug"]["twice"]["Max"], data["y_grad.0.debug"]["twice"]["Mean"]) == (2 * X.max(), 3)


def test_the_monitor_records_an_optimizers_gradients():
    net, probe = Net(), debugger("grad_probe", grad_level="L1")
    optimizer = nn.SGD(net.trainable_params())
    probe.monitor(optimizer)
    _, gradients = gradients_of(net, ms.Tensor(X))
    optimizer(gradients)
    with Path("dump/rank0/grad_summary_0.csv").open(encoding="utf-8-sig") as stream:
        norms = {row["param_name"]: float(row["norm"]) for row in csv.DictReader(stream)}
    assert norms == pytest.approx(
        {
            weight.name: np.linalg.norm(each.asnumpy())
            for weight, each in zip(optimizer.parameters, gradients, strict=True)
        }
    )


def test_the_callbacks_dump_each_step_of_a_resumed_training():
    net = Net()
    rows = ms.dataset.NumpySlicesDataset((X, X[:, :4]), ["x", "y"], shuffle=False).batch(4)
    model = ms.train.Model(net, nn.MSELoss(), nn.SGD(net.trainable_params()))

    class Resumed(ms.train.Callback):
        def on_train_begin(self, run_context):
            run_context.original_args().cur_step_num = 5

    model.train(1, rows, [Resumed(), MsprobeInitStep(), MsprobeStep(debugger("statistics"))], dataset_sink_mode=False)
    assert sorted(each.name for each in Path("dump").glob("step*")) == ["step5", "step6"]
    assert "Functional.tanh.0.backward" in recorded(step=6)


def test_graph_mode_and_kernel_dumps_are_refused_with_the_reason():
    with pytest.raises(ValueError, match="Ascend's runtime"):
        debugger("tensor", "L2")
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        with pytest.raises(ValueError, match=r"Ascend's runtime.*PYNATIVE_MODE"):
            debugger("tensor").start()
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)


def test_seed_all_can_remove_dropout(monkeypatch):
    for owner in (ops, mint.nn.functional, nn, mint.nn):
        for name in (each for each in dir(owner) if each.lower() in ("dropout", "dropout1d", "dropout2d", "dropout3d")):
            target = (owner, name) if name.islower() else (getattr(owner, name), "construct")
            monkeypatch.setattr(*target, getattr(*target, None), raising=False)
    seed_all(1, rm_dropout=True)
    assert (ops.dropout(nn.Dropout(p=0.9).set_train()(ms.Tensor(X)), 0.9).asnumpy() == X).all()
