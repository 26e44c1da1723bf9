"""What a record holds. The oracle is plain torch in float64, on tensors that the test keeps itself."""

import dataclasses
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import freebench
import pytest
import torch
from helpers import assert_same_bits
from models import gpt2, llama, resnet, train
from torch import nn
from torch.utils.checkpoint import checkpoint

FOLDER = Path("freebench-out/step0/rank")


def record(model=None, **options):
    return freebench.watch(model, handler="record", quiet=True, **options)


def read(name="dump.json", folder=FOLDER):
    content = json.loads((folder / name).read_text())
    return content.get("data", content)


def assert_describes(entry, tensor):
    exact = tensor.detach().double()
    expected = [each.item() for each in (exact.max(), exact.min(), exact.mean(), exact.norm())]
    assert [entry[key] for key in ("Max", "Min", "Mean", "Norm")] == pytest.approx(expected, rel=1e-12, abs=1e-15)
    assert (entry["dtype"], entry["shape"]) == (str(tensor.dtype), list(tensor.shape))


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))


@pytest.mark.parametrize("kind", ["statistics", "checksums", "tensors"])
@pytest.mark.parametrize(("make", "precision"), [(llama, "autocast"), (gpt2, "bfloat16"), (resnet, "float32")])
def test_recording_leaves_training_bit_identical(make, precision, kind):
    run, state = train(make, precision, 2, lambda model: record(model, level="mix", record=kind))
    assert_same_bits(state, train(make, precision, 2)[1])
    assert run.coverage.failed == {}
    assert run.coverage.checked == sum(len(read(folder=each)) for each in Path("freebench-out").glob("step*/rank"))


def test_operators_and_modules_in_both_stages_although_an_output_is_changed_in_place():
    model, x = mlp(), torch.randn(2, 3, 4, requires_grad=True)
    with record(level="mix"):
        model(x).square().sum().backward()
    data, recorded = read(), (x.grad, model[0].weight.grad)

    hidden = model[0](x)
    hidden_gradient = torch.autograd.grad(model[2](hidden.relu()).square().sum(), hidden)[0]
    for forward, backward in (
        ("aten.linear.0.forward", "aten.linear.0.backward"),
        ("Module.0.Linear.forward.0", "Module.0.Linear.backward.0"),
    ):
        assert_describes(data[forward]["input_args"][0], x)
        assert_describes(data[forward]["output"][0], hidden)
        assert_describes(data[backward]["input"][0], hidden_gradient)
        assert_describes(data[backward]["output"][0], recorded[0])
    assert_describes(data["aten.relu_.0.forward"]["input_args"][0], hidden)
    assert_describes(data["aten.linear.0.backward"]["output"][1], recorded[1])
    assert_describes(data["Module.0.Linear.forward.0"]["parameters"]["bias"], model[0].bias)
    assert_describes(data["Module.0.Linear.parameters_grad.0"]["weight"][0], recorded[1])

    tree = read("construct.json")
    assert tree["aten.linear.1.forward"] == "Module.2.Linear.forward.0"
    assert tree["Module.2.Linear.backward.0"] == "Module.Sequential.backward.0"
    assert tree["aten.sum.0.forward"] is None
    frames = next(frames for names, frames in read("stack.json").values() if "aten.linear.1.forward" in names)
    assert frames[0].endswith("model(x).square().sum().backward()")


def test_a_gradient_is_the_calls_own_share_summed_over_its_uses():
    class Twice(nn.Module):
        def forward(self, x, *, gain):
            return x * gain + x.sin()

    x = torch.randn(5, requires_grad=True)
    with record(level="L0"):
        (Twice()(x, gain=torch.tensor(3.0)) + 100 * x).sum().backward()
    data = read()
    assert list(data) == ["Module.Twice.forward.0", "Module.Twice.backward.0"]
    assert data["Module.Twice.forward.0"]["input_kwargs"]["gain"]["Max"] == 3
    assert_describes(data["Module.Twice.backward.0"]["output"][0], 3 + x.cos())


def test_modules_may_return_dataclasses_and_dicts_and_may_raise():
    @dataclasses.dataclass
    class Result:
        main: torch.Tensor
        others: dict

    class Odd(nn.Module):
        def forward(self, x):
            others = {"unused": x.exp(), "thing": object(), "count": 2**70}
            others["itself"] = others
            return Result(x * 2, others)

    x = torch.ones(3, requires_grad=True)
    with record(level="L0") as run:
        with pytest.raises(RuntimeError):
            nn.Linear(2, 2)(x)
        Odd()(x).main.sum().backward()
    data = read()
    assert_describes(data["Module.Odd.forward.0"]["output"][0]["others"]["unused"], x.exp())
    assert_describes(data["Module.Odd.backward.0"]["output"][0], torch.full((3,), 2.0))
    assert read("construct.json")["Module.Odd.forward.0"] is None
    assert run.coverage.failed == {}


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_clipping_and_the_optimizer_are_marked(reentrant):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=True)

    def closure():
        checkpoint(model, torch.randn(3, 4, requires_grad=True), use_reentrant=reentrant).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    with record():
        optimizer.step(closure)
    marks = {name: (each.get("is_recompute"), each.get("phase")) for name, each in read().items()}
    assert marks["aten.linear.0.forward"] == (False, None)
    assert marks["aten.linear.2.forward"] == (True, None)
    assert marks["aten.linalg_vector_norm.0.forward"] == (False, "clipping")
    assert marks["aten._foreach_add_.0.forward"] == (False, "optimizer")
    assert_describes(read()["aten._foreach_add_.0.forward"]["output"][0], model[0].weight)


def test_nans_and_infinities_are_counted():
    with record():
        torch.tensor([1.0, 0.0, -1.0, 4.0, -2.0]).log()
    entry = read()["aten.log.0.forward"]["output"][0]
    assert (entry["nan_count"], entry["inf_count"], entry["Min_except_inf_nan"]) == (2, 1, 0)
    assert entry["Max"] != entry["Max"]


def test_checksums_and_tensors():
    x = torch.randn(1000, 8)[:2].t()
    with record(record="checksums"):
        y = x.half()
    assert read()["aten.to.0.forward"]["output"][0]["md5"] == f"{zlib.crc32(y.numpy().tobytes()):08x}"
    with record(record="tensors"):
        x.neg()
    file = FOLDER / "dump_tensor_data" / read()["aten.neg.0.forward"]["input_args"][0]["data_name"]
    assert torch.equal(torch.load(file, weights_only=True), x)
    assert file.stat().st_size < 2000  # not its whole storage


def test_a_tensor_record_stops_before_it_passes_its_size():
    x = torch.ones(25_000)
    with (
        pytest.warns(freebench.FreebenchWarning, match="record_size: .* ends there") as given,
        record(record="tensors", record_size="1MB") as run,
    ):
        for _ in range(20):
            x = x + 1
    assert 800_000 < sum(file.stat().st_size for file in FOLDER.glob("dump_tensor_data/*")) <= 1_000_000
    assert (len(given), x[0].item()) == (1, 21)
    assert run.coverage.checked + run.coverage.skipped["record is full"] == 20


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"ops": "relu_"}, ["aten.relu_.0.forward", "aten.relu_.0.backward"]),
        ({"modules": "2", "stage": "backward"}, ["aten.linear.1.backward"]),
        (
            {"between": ["aten.relu_.0.forward", "linear.1"], "stage": "forward"},
            ["aten.relu_.0.forward", "aten.linear.1.forward"],
        ),
        (
            {"between": ["Module.1.ReLU.forward.0"] * 2, "level": "mix", "stage": "forward"},
            ["aten.relu_.0.forward", "Module.1.ReLU.forward.0"],
        ),
        ({"ops": "*.ReLU.*", "level": "mix", "stage": "forward"}, ["aten.relu_.0.forward", "Module.1.ReLU.forward.0"]),
    ],
)
def test_filters(options, names):
    model, x = mlp(), torch.randn(3, 4)
    with record(model, **options):
        model(x).sum().backward()
    assert list(read()) == names


def test_one_side_a_second_backward_and_a_name_that_never_comes():
    x = torch.ones(2, requires_grad=True)
    with (
        pytest.warns(freebench.FreebenchWarning, match="between: 'aten.typo.0'"),
        record(sides="output", between="exp.0,aten.typo.0"),
    ):
        loss = x.exp().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    data = read()
    assert data["aten.exp.0.forward"]["input_args"] == data["aten.exp.0.backward"]["input"] == []
    assert_describes(data["aten.exp.0.backward.pass2"]["output"][0], x.exp())


def test_save_keeps_nested_values_and_their_gradients_step_by_step():
    weight = torch.ones(3, requires_grad=True)
    with record(level="debug", record="tensors") as run:
        for step in range(2):
            y = weight * (step + 2)
            run.save({"y": y, "more": [weight, 0.5]}, "a/b")
            y.square().sum().backward()
            run.step()
    folder = Path("freebench-out/step1/rank")
    data = read("debug.json", folder)
    assert list(data) == ["a/b.0.debug", "a/b_grad.0.debug"]
    assert data["a/b.0.debug"]["more"][1] == {"type": "float", "value": 0.5}
    assert_describes(data["a/b_grad.0.debug"]["y"], 2 * y)
    assert_describes(data["a/b_grad.0.debug"]["more"][0], 6 * y)
    assert torch.equal(torch.load(folder / "dump_tensor_data" / data["a/b.0.debug"]["y"]["data_name"]), y)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"level": "mix"}, "level: .*set handler to record"),
        ({"handler": "record", "perturb": "add_noise"}, "runs nothing a second time"),
        ({"handler": "record", "between": "a"}, "between: expected two names"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        freebench.watch(**options)


def test_a_thread_that_loads_data_is_counted_and_shifts_no_name():
    model = mlp()
    with record(model) as run, ThreadPoolExecutor(1) as pool:
        x = pool.submit(torch.ones(4).neg).result()
        pool.submit(model, x.neg()).result()
    assert [name.split(".")[1] for name in read()] == ["ones", "neg", "linear", "relu_", "linear"]
    assert "aten.neg.0.forward" in read()
    assert run.coverage.skipped["another thread"] == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_modules_in_a_forked_worker_write_nothing():
    transform = nn.Tanh()
    loader = torch.utils.data.DataLoader(range(300), num_workers=1, collate_fn=lambda _: transform(torch.ones(2)))
    with record(level="L0"):
        nn.ReLU()(torch.ones(2))
        assert len(list(loader)) == 300
    assert list(read()) == ["Module.ReLU.forward.0"]
