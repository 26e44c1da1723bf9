"""A plan holds on batches that its search has not seen. The truth is a float64 copy, without freebench."""

import copy
from pathlib import Path

import freebench
import pytest
import torch
from freebench._engine import native
from helpers import line_of
from torch import nn


class Peaked(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        e = (x * self.gain).exp()
        return e / e.amax(-1, keepdim=True)


class Layers(nn.Module):
    def __init__(self, *gains):
        super().__init__()
        self.layers = nn.ModuleList(map(Peaked, gains))

    def forward(self, x):
        return sum(each(x) for each in self.layers)


def uniform(count, size=1.0):
    return list((size * (2 * torch.rand(count, 16, 32) - 1)).half())


def error_of(model, exact, x):
    true = exact(x.double())
    return float(((model(x) - true).norm() / true.norm()).detach())


def names(result):
    return [each.name for each in result.plan.modules]


def test_layers_near_their_limit_are_named_with_the_one_that_is_over_it():
    model = Layers(13, 10, 1)
    exact, result = copy.deepcopy(model), freebench.rescue(model, uniform(1)[0])
    assert (names(result), result.confirmed_on, result.neighbours) == (["layers.*"], 0, 4)
    freebench.apply(model, result.file)
    assert max(error_of(model, exact, x) for x in uniform(20, 1.5)) <= result.tolerance


def test_a_layer_with_room_stays_out_and_the_stated_margin_is_real():
    model = Layers(13, 1)
    result = freebench.rescue(model, batches=(batches := uniform(8)))
    assert (names(result), result.searched_on, result.confirmed_on) == (["layers.0"], 4, 4)
    freebench.apply(model, result.plan)
    margin = result.margin.factor
    assert [all(model(x * margin * each).isfinite().all() for x in batches) for each in (0.8, 1.1)] == [True, False]


@pytest.mark.parametrize("bad", [2, 7])
@pytest.mark.parametrize("source", [list, iter, lambda batches: torch.utils.data.DataLoader(batches, batch_size=None)])
def test_a_fault_that_only_a_later_batch_has_is_rescued(source, bad):
    model, batches = Layers(2), uniform(8)
    assert freebench.rescue(model, batches=batches).outcome == "not needed"
    batches[bad] = batches[bad] * 6
    state = torch.get_rng_state()
    result = freebench.rescue(model, source(batches))
    assert torch.equal(state, torch.get_rng_state())
    freebench.apply(model, result.plan)
    assert error_of(model, Layers(2), batches[bad]) <= result.tolerance


def test_a_list_that_the_model_takes_is_one_batch():
    assert freebench.rescue(nn.CosineSimilarity(), uniform(2)).searched_on == 1


def test_a_fault_that_only_some_dropout_seeds_show_is_rescued():
    model, x = nn.Sequential(nn.Dropout(0.3), Peaked(1)), torch.rand(1, 64).half()
    x[0, 0] = 9
    torch.manual_seed(next(seed for seed in range(99) if torch.manual_seed(seed) and model(x).isfinite().all()))
    freebench.apply(model, freebench.rescue(model, x).plan)
    assert all(model(x).isfinite().all() for _ in range(50))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(32, 512), nn.Linear(512, 32)

    def forward(self, x):
        centred = (x + 1000) - 1000  # culprit
        return self.outer(self.inner(centred).tanh())


def test_one_line_is_preferred_to_its_module_and_is_also_spelt_as_a_cast():
    model, (x, other) = nn.Sequential(Attention(), nn.Tanh()).half(), uniform(2)
    exact, result = copy.deepcopy(model).double(), freebench.rescue(model, x)
    (planned,) = result.plan.modules
    assert (planned.name, [place for place, _ in planned.lines]) == ("0", [f"test_holding.py:{line_of(Attention)}"])
    assert result.bytes_cost < result.all_wide_bytes_cost / 2
    ((_, _, new),) = result.source_change.lines
    assert new == "centred = ((x.float() + 1000) - 1000).to(x.dtype)  # culprit"
    assert error_of(model, exact, other) > 10 * result.tolerance
    freebench.apply(model, result.file)
    assert error_of(model, exact, other) <= result.tolerance


def test_a_line_that_has_changed_since_makes_its_whole_module_wide():
    model, (x,) = nn.Sequential(Attention()).half(), uniform(1)
    exact = copy.deepcopy(model).double()
    stale = freebench.PlannedModule("0", lines=((f"test_holding.py:{line_of(Attention) + 1}", "centred = x"),))
    with pytest.warns(freebench.FreebenchWarning, match="not the line that the plan was made for"):
        freebench.apply(model, freebench.Plan((stale,)))
    assert error_of(model, exact, x) < 1e-3


class Writes(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(32)

    def forward(self, x, cache):
        y = self.norm(x) * 2  # culprit
        cache[0].add_(y[0].detach())
        y[1].mul_(0)
        cache[1] = y[1].detach()
        return y, y.float(), torch.zeros(1, dtype=y.dtype)


@pytest.mark.parametrize("count", range(1, 6))
def test_wide_lines_keep_the_programs_writes_and_dtypes(count):
    models, (x,) = [Writes().half() for _ in range(2)], uniform(1)
    place = f"test_holding.py:{line_of(Writes)}-{line_of(Writes) + count - 1}"
    freebench.apply(models[1], freebench.Plan((freebench.PlannedModule("*", lines=((place, ""),)),)))
    caches = torch.ones(2, 2, 32).half()
    results = [model(x, cache) for model, cache in zip(models, caches, strict=True)]
    for each in results:
        (each[1] * x).sum().backward()
    for pair in (results, caches, [each.state_dict() for each in models], [each.norm.weight.grad for each in models]):
        torch.testing.assert_close(*pair, rtol=0.01, atol=0.01)


class Power(nn.Module):
    def forward(self, x):
        return (x * x).mean(-1)


def test_bfloat16_is_chosen_where_only_range_is_lacking():
    x = torch.randn(64, 4096).half().index_fill(1, torch.tensor(0), 300)
    result = freebench.rescue(nn.Sequential(Power()), x, tolerance=0.02)
    assert [each.dtype for each in result.plan.modules] == ["bfloat16"]
    result = freebench.rescue(nn.Sequential(Power()), x, tolerance=1e-3)
    assert [each.dtype for each in result.plan.modules] == ["float32"]


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(32, 32, bias=False)
        nn.init.constant_(self.branch.weight, 4000)

    def forward(self, x):
        stream = x + self.branch(x.abs())
        return (stream / stream.amax()).to(x.dtype)


def test_a_result_that_the_program_can_take_wide_stays_wide_under_both_ways_to_use_the_plan():
    model, (x,) = Stream().half(), uniform(1, 2)
    exact, result = copy.deepcopy(model).double(), freebench.rescue(model, x)
    assert [(each.name, each.stays_wide) for each in result.plan.modules] == [("branch", True)]
    for named in (model, None):
        with freebench.watch(named, plan=result.file):
            y = model(x)
        torch.testing.assert_close(y.double(), exact(x.double()), rtol=0.01, atol=0)
    assert not model(x).isfinite().all()


def test_the_best_plan_is_given_where_none_mends_every_batch():
    def step(model, x):
        return model(x) / x.abs().sum(-1, keepdim=True).sign() * x / x

    model, batches = Layers(13), uniform(8)
    batches[6][0] = 0
    result = freebench.rescue(model, batches=batches, step=step)
    assert (result.outcome, result.file) == ("not confirmed", Path("freebench-out/plan.yaml"))
    assert (names(result), result.findings[0].wide_run_shares_it) == (["layers.0"], True)
    assert result.after.worst < result.before.worst
    assert "comes nearest" in result.summary()
    assert freebench.rescue(Layers(1), batches=batches, step=step).outcome == "beyond precision"


def test_apply_says_that_there_is_no_plan():
    with pytest.raises(ValueError, match="there is none to apply"):
        freebench.apply(Layers(1), freebench.rescue(Layers(1), uniform(1)[0]).plan)


@pytest.mark.parametrize(("batches", "message"), [(iter(()), "there are none"), (torch.ones(2), "expected a list of")])
def test_bad_batches_are_refused(batches, message):
    with pytest.raises(ValueError, match=f"batches: {message}"):
        freebench.rescue(Layers(1), batches=batches)


def test_a_neighbour_has_the_statistics_of_its_batch_and_other_values():
    given = 80 + torch.randn(4000, 3) * torch.tensor([0.01, 1, 3])
    made = native.neighbour_of(given, 1)
    torch.testing.assert_close(made.mean(0), given.mean(0), rtol=0.01, atol=0)
    torch.testing.assert_close(made.std(0), given.std(0), rtol=0.05, atol=0)
    assert torch.isin(made[:, 2], given[:, 2]).float().mean() < 0.1
    for fixed in (torch.rand(4, 8) < 0.5, torch.arange(8).expand(4, 8), torch.full([4, 4], -torch.inf).triu(1)):
        assert torch.equal(native.neighbour_of(fixed, 1), fixed)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(700, 512),
        lambda: torch.ones(300_000),
        lambda: torch.outer(torch.randn(4093), torch.randn(128)),
        lambda: torch.zeros(9000, 64).index_fill(0, torch.tensor([7, 8000]), 1),
    ],
)
def test_a_condensed_tensor_keeps_its_norm_and_its_nans(make):
    tensor = make()
    assert native.condensed(tensor).numel() < 5000
    assert float(native.condensed(tensor).norm()) == pytest.approx(float(tensor.norm()), rel=0.05)
    tensor.view(-1)[-1] = torch.nan
    assert native.condensed(tensor).isnan().any()


def test_a_neighbours_integers_stay_in_their_columns():
    given = torch.stack([torch.arange(50, 58), torch.arange(8)], 1)
    made = native.neighbour_of(given, 1)
    assert not torch.equal(made, given)
    assert torch.equal(made.sort(0).values, given)


def test_a_new_loss_scaler_that_overflows_on_purpose_needs_no_rescue():
    model, scaler = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 1)), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(model, x):
        with torch.autocast("cpu", torch.float16):
            loss = (model(x).float() - 3).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    x = torch.randn(4, 32)
    assert freebench.rescue(model, x, step=step).outcome == "not needed"
    assert scaler.get_scale() == 65536
    step(model, x)
    assert scaler.get_scale() < 65536


class Keeps(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("constant", torch.arange(1000, 1004.0))
        self.register_buffer("last", torch.zeros(4))

    def forward(self, x, cache, kept):
        self.last = cache[0] = x * self.constant  # culprit
        kept.append(self.last)
        return x


@pytest.mark.parametrize("lines", [(), ((f"test_holding.py:{line_of(Keeps)}", ""),)])
def test_bfloat16_changes_only_what_the_module_writes(lines):
    model, cache, kept = Keeps().half(), torch.full([2, 4], 1001.0).half(), []
    freebench.apply(model, freebench.Plan((freebench.PlannedModule("*", "bfloat16", lines=lines),)))
    copy.deepcopy(model)(torch.zeros(4).half(), cache.clone(), [])
    model(torch.zeros(4).half(), cache, kept)
    assert (model.constant.tolist(), cache.tolist()) == ([1000, 1001, 1002, 1003], [[0] * 4, [1001] * 4])
    assert (model.last.dtype, kept[0].dtype) == (torch.float16, torch.float16)


def test_two_plans_can_be_undone_in_either_order():
    model = nn.Sequential(nn.Linear(2, 2)).half()
    for undo in [freebench.apply(model, freebench.Plan((freebench.PlannedModule(name),))) for name in ("0", "*")]:
        undo()
    assert not any("forward" in vars(each) for each in model.modules())


def test_ordinary_rounding_needs_no_rescue_and_hides_no_later_fault():
    class Sensitive(nn.Module):
        def forward(self, x):
            return (80 * x).sin() + 0 * x.exp()

    model, batches = nn.Sequential(Sensitive()), uniform(8)
    result = freebench.rescue(model, batches=batches)
    assert (result.outcome, result.searched_on) == ("not needed", 8)
    assert native.ordinary_deviation("float16") < result.before.worst
    batches[7][0, 0] = 12
    assert freebench.rescue(model, batches=batches).outcome == "rescued"
