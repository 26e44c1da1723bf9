import copy
import importlib.util
import pickle
import random
from pathlib import Path

import freebench
import pytest
import torch
from freebench import Plan, PlannedModule
from freebench._tools.rescue.units import Unit, shrink
from helpers import ROOT, assert_same_bits, command, line_of, read_report
from planted import FAULTY, LENGTH, Transformer
from torch import nn


def example():
    spec = importlib.util.spec_from_file_location("three", ROOT / "examples/rescue_three_models.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


three = example()


def kept(result):
    return [each.name for each in (*result.plan.modules, *result.plan.updates)] + list(result.plan.lines)


@pytest.mark.parametrize(
    ("kind", "site"),
    [
        (three.Overflow, "norm"),
        (three.Positions, "rotary"),
        (three.Absorption, "*"),
    ],
)
def test_a_rescued_training_ends_where_float32_does(kind, site):
    goal = three.ending(three.train(kind, torch.float32)[0])
    losses, result = three.train(kind, kind.dtype, rescued=True)
    assert kept(result) == [site]
    assert three.ending(losses) == pytest.approx(goal, rel=0.02)
    assert three.ending(three.train(kind, kind.dtype)[0]) > 1.1 * goal


@pytest.mark.parametrize(
    ("fault", "offset"), [("float16 RMSNorm", 400 * (torch.arange(32) == 3)), ("one-pass variance", 2000)]
)
def test_one_fault_in_twelve_layers_takes_few_trials(fault, offset):
    model = Transformer(offset)
    model.layers[FAULTY].norm.fault = fault
    result = freebench.rescue(model, torch.randint(100, (1, LENGTH // 4)))
    assert kept(result) == [f"layers.{FAULTY}.norm"]
    assert result.trials <= 20
    assert result.after.worst <= result.tolerance < result.before.worst
    assert result.casts_cost is not None
    assert Plan.load(result.file) == result.plan


def test_the_model_its_optimizer_and_the_generators_are_left_as_they_were():
    model = nn.Sequential(nn.Linear(8, 8), three.RMSNorm(), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).half()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(model, x):
        loss = model(x * (1 + random.random())).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss

    def state():
        found = {"generator": torch.get_rng_state(), "python": torch.tensor(random.getstate()[1])} | model.state_dict()
        for name, weight in model.named_parameters():
            found |= {f"{name} grad": weight.grad, f"{name} momentum": optimizer.state[weight]["momentum_buffer"]}
        return copy.deepcopy(found)

    step(model, torch.randn(16, 8).half())
    batch = torch.randn(16, 8).half() * 300
    before = state()
    freebench.rescue(model, batch, step=step)
    assert_same_bits(state(), before)
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())


class Loose(nn.Module):
    def forward(self, x):
        y = x * 2
        squares = y.square()  # culprit
        power = squares.mean(-1, keepdim=True)
        scale = power.rsqrt()
        return (y * scale).tanh()


def test_a_fault_outside_any_submodule_is_rescued_by_its_lines():
    result = freebench.rescue(Loose(), (torch.randn(4, 64) * 300).half())
    (whole,) = result.plan.modules
    assert [place for place, _ in whole.lines] == [f"test_rescue.py:{line_of(Loose) + n}" for n in range(3)]


def test_a_fault_outside_the_model_needs_the_engine():
    def step(model, x):
        squares = model(x).square()  # culprit
        return squares.mean(-1)

    result = freebench.rescue(
        nn.Identity(), torch.randn(4, 4096).half().clamp(-2, 2).index_fill(1, torch.tensor(0), 300), step=step
    )
    assert (result.outcome, result.casts_cost) == ("rescued", None)
    assert result.plan.lines[0] == f"test_rescue.py:{line_of(step)}"
    with pytest.raises(ValueError, match="has the line test_rescue"):
        freebench.apply(nn.Identity(), result.plan)


def test_a_sound_step_needs_no_rescue():
    result = freebench.rescue(three.RMSNorm(), torch.randn(4, 64).half())
    assert (result.outcome, result.plan) == ("not needed", None)


def test_a_fault_that_float64_shares_is_beyond_precision(capsys):
    result = freebench.rescue(nn.Softmax(-1), torch.full((2, 4), -torch.inf))
    assert (result.outcome, result.plan) == ("beyond precision", None)
    assert "Leave at least one position unmasked" in capsys.readouterr().err
    assert not Path("freebench-out/plan.yaml").exists()


def test_a_result_that_its_dtype_cannot_hold_is_not_called_rescued():
    result = freebench.rescue(nn.Identity(), torch.full((2,), 300.0).half(), step=lambda _, x: x * x)
    assert result.outcome == "beyond precision"


def test_a_step_that_does_not_repeat_is_refused():
    factors = iter(range(1, 100))
    with pytest.raises(ValueError, match=r"two runs of the step .* differ .* an iterator that the step draws from"):
        freebench.rescue(nn.Identity(), torch.ones(4), step=lambda _, x: x * next(factors))


def test_shrinking_finds_exactly_what_is_needed():
    chance = random.Random(0)
    units = tuple(Unit(str(n)) for n in range(24))
    for size in (1, 1, 1, 2, 3, 8, 24):
        needed, trials = set(chance.sample(units, size)), []
        assert set(shrink(units, lambda part, n=needed, t=trials: t.append(part) or n <= set(part))) == needed
        assert size > 1 or len(trials) <= 10


def normalising():
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(three.RMSNorm(), nn.BatchNorm1d(8)), nn.Linear(8, 2)).half()
    return model, (torch.randn(16, 8) * 600).half()


def test_apply_mends_with_casts_and_leaves_the_state_dict():
    model, x = normalising()
    exact = copy.deepcopy(model).double()
    exact(x.double()).square().sum().backward()
    described = [(key, value.dtype) for key, value in model.state_dict().items()]

    undo = freebench.apply(model, Plan((PlannedModule("1"),)))
    y = model(x)
    y.square().sum().backward()

    assert y.dtype == torch.float16
    assert [(key, value.dtype) for key, value in model.state_dict().items()] == described
    for ours, true in [
        (model[1][1].weight.grad, exact[1][1].weight.grad),
        (model[1][1].running_var, exact[1][1].running_var),
    ]:
        torch.testing.assert_close(ours.double(), true, rtol=0.02, atol=0.01)
    assert torch.equal(copy.deepcopy(model)(x), y)
    undo()
    assert not torch.equal(model(x), y)


def test_an_applied_model_can_be_pickled():
    model = nn.Sequential(nn.Linear(2, 2)).half()
    freebench.apply(model, Plan((PlannedModule("0"),)))
    x = torch.randn(3, 2).half()
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))


@pytest.mark.usefixtures("compiler")
def test_an_applied_model_compiles_into_one_graph():
    model, x = normalising()
    freebench.apply(model, Plan((PlannedModule("1"),)))
    eager = copy.deepcopy(model)
    for each in (eager, torch.compile(model, backend="aot_eager", fullgraph=True)):
        each(x).square().sum().backward()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    torch.testing.assert_close(model[0].weight.grad, eager[0].weight.grad)


@pytest.mark.parametrize("use", [freebench.apply, lambda model, plan: freebench.watch(model, plan=plan)])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format: 1\nmodules: [nrom]", "no module 'nrom'; the nearest are 'norm'"),
        ("format: 4\nlayers: [norm]", "line 1: format: .*formats 1 to 3, not 4"),
        ("format: 3\nupdates: [head.bais]", "no parameter 'head.bais'; the nearest are 'head.bias'"),
        ("format: 3\nupdates: [{name: '*', by: kahan}]", "line 2: by: unknown value 'kahan'"),
        ("modules: [norm]", "begins with `format: 1`"),
        ("format: 1\nmodules: []", "keeps nothing wide"),
        ("format: 1\nmodules:\n  - name: norm\n    dtype: half", "line 4: dtype: unknown value 'half'"),
        ("format: 1\nlines: ['a.py:']", "names no source lines"),
    ],
)
def test_a_bad_plan_is_refused(use, text, message):
    Path("plan.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        use(three.Overflow(), "plan.yaml")


@pytest.mark.release
def test_a_script_is_rescued_and_then_run_with_its_plan():
    demo = ROOT / "examples/demo.py"
    done = command("rescue", "--step", "2", demo)
    assert (done.returncode, done.stdout) == (0, "")
    assert "kept wide: demo.py:16 of module norm" in done.stderr
    assert "found on 2 batches, and confirmed on 1 other batch" in done.stderr

    assert command("run", "--plan", "freebench-out/plan.yaml", demo).returncode == 0
    assert read_report()["findings"] == []
    assert sum(api["fixed"] for api in read_report()["apis"]) > 20

    Path("other.yaml").write_text("format: 1\nmodules: [nrom]")
    refused = command("run", "--plan", "other.yaml", demo)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "the nearest are 'norm'" in refused.stderr


@pytest.mark.release
def test_a_step_that_the_script_never_reaches_is_refused():
    done = command("rescue", "--step", "9", ROOT / "examples/demo.py")
    assert done.returncode == 2
    assert "it took 5 steps" in done.stderr


@pytest.mark.release
def test_a_script_whose_scaler_skips_every_step_is_rescued():
    Path("train.py").write_text(
        """if True:
        import torch
        class Share(torch.nn.Module):
            def forward(self, x):
                return (x * x) / (x * x).sum(-1, keepdim=True)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), Share(), torch.nn.Linear(8, 1))
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", init_scale=1024)
        while True:
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(4, 8) * 900).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        """
    )
    assert command("rescue", "train.py").returncode == 0
    assert [each.name for each in Plan.load("freebench-out/plan.yaml").modules] == ["1"]


class Square(nn.Module):
    def forward(self, x):
        return x * x


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def test_a_value_that_does_not_fit_its_dtype_stays_wide_up_to_its_consumer():
    model = nn.Sequential(nn.Linear(8, 8), Square(), Root(), nn.Linear(8, 8)).half()
    x = (1000 * torch.randn(4, 8)).half()
    result = freebench.rescue(model, x)
    freebench.apply(model, result.file)
    assert (result.outcome, result.casts_cost is None, bool(model(x).isfinite().all())) == ("rescued", False, True)


def test_a_plan_takes_globs():
    model = nn.Sequential(*(nn.Sequential(nn.Sequential(Square(), Root()), nn.Identity()) for _ in range(3)))
    x = torch.tensor([300.0]).half()
    Path("plan.yaml").write_text("format: 1\nmodules: ['*.0']\n")
    assert model(x).item() == float("inf")
    with freebench.watch(model, plan="plan.yaml"):
        assert model(x).item() == 300
    freebench.apply(model, "plan.yaml")
    assert model(x).item() == 300
