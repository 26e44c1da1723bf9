"""Updates that a 16-bit weight would drop. The truth is the same optimizer on float32 weights."""

import copy
import io

import freebench
import pytest
import torch
from freebench import Plan, PlannedUpdate
from helpers import assert_same_bits
from torch import nn


def model_with(*sizes, dtype=torch.bfloat16):
    """Weights whose values lie between each size and twice that."""
    return nn.ParameterList(nn.Parameter((size * (1 + torch.rand(64, 64))).to(dtype)) for size in sizes)


def step_of(optimizer):
    def step(model, x):
        optimizer.zero_grad()
        loss = sum((each.float() * x).sum() for each in model)
        loss.backward()
        optimizer.step()
        return loss

    return step


def trained(model, optimizer, steps, size=lambda _: 1):
    data = torch.Generator().manual_seed(1)
    for number in range(steps):
        step_of(optimizer)(model, size(number) * (0.5 + torch.randn(64, 64, generator=data)))
    return torch.stack(list(model)).detach().float()


def test_only_the_weights_that_need_it_are_planned():
    model = model_with(1, 1e-3)
    result = freebench.rescue(model, torch.randn(64, 64), step=step_of(torch.optim.SGD(model.parameters(), 3e-4)))
    assert (result.outcome, result.plan) == ("rescued", Plan(updates=(PlannedUpdate("0"),)))
    assert Plan.load(result.file) == result.plan


def test_state_that_cannot_decay_is_planned_though_no_weight_loses_its_update():
    model = model_with(1e-3)
    exact, optimizer = copy.deepcopy(model).float(), torch.optim.Adam(model.parameters(), 1e-3)
    result = freebench.rescue(model, torch.randn(64, 64), step=step_of(optimizer))
    assert [each.state for each in result.plan.updates] == [("exp_avg_sq",)]
    undo = freebench.apply(model, result.plan)
    pairs = [(model, optimizer), (exact, torch.optim.Adam(exact.parameters(), 1e-3))]
    for each in pairs:
        trained(*each, 300, size=lambda number: 1 if number < 20 else 0.01)
    ours, true = (dict(each.state[weights[0]]) for weights, each in pairs)
    undo()
    assert {each.dtype for each in optimizer.state[model[0]].values() if each.dim()} == {torch.bfloat16}
    torch.testing.assert_close(ours["exp_avg_sq"], true["exp_avg_sq"], rtol=0.01, atol=0)
    assert ours["exp_avg"].dtype == torch.bfloat16


def test_sound_updates_need_no_rescue():
    model = model_with(0.01)
    step = step_of(torch.optim.SGD(model.parameters(), 0.01, momentum=0.9))
    assert freebench.rescue(model, torch.randn(64, 64), step=step).outcome == "not needed"


@pytest.mark.parametrize("by", ["compensated", "wide", "stochastic"])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_each_way_moves_the_weights_as_float32_does(by, options):
    model = model_with(1, 1)
    start, exact = torch.stack(list(model)).detach().float(), copy.deepcopy(model).float()
    undo = freebench.apply(model, Plan(updates=(PlannedUpdate("0", by, ("exp_avg_sq",)),)))
    state = torch.get_rng_state()
    ours, true = (
        trained(each, torch.optim.AdamW(each.parameters(), 1e-3, **options), 200) - start for each in (model, exact)
    )
    undo()
    assert float(ours[0].mean() / true[0].mean()) == pytest.approx(1, abs=0.02)
    assert by == "stochastic" or (ours[0] - true[0]).abs().max() <= 2**-7
    assert ours[1].abs().max() == 0
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_run_that_is_resumed_from_a_checkpoint_is_bit_identical(dtype):
    ends = []
    for is_resumed in (False, True):
        torch.manual_seed(0)
        model = model_with(1, dtype=dtype)
        undo = freebench.apply(model, Plan(updates=(PlannedUpdate("*", state=("exp_avg_sq",)),)))
        optimizer = torch.optim.Adam(model.parameters(), 1e-4)
        trained(model, optimizer, 10, size=lambda _: 1e-3)
        if is_resumed:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer = torch.optim.Adam(model.parameters(), 1e-4)
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        ends.append({"weight": trained(model, optimizer, 10, size=lambda _: 1e-3), **optimizer.state[model[0]]})
        undo()
    assert_same_bits(*ends)


def test_closures_and_hooks_see_the_real_weights():
    model, seen = model_with(1), []
    optimizer, start = torch.optim.SGD(model.parameters(), 0.25), model[0].detach().clone()

    def note(*_):
        seen.append((optimizer.param_groups[0]["params"][0] is model[0], torch.equal(model[0], start)))

    def closure():
        note()
        model[0].sum().backward()

    optimizer.register_step_pre_hook(note)
    optimizer.register_step_post_hook(note)
    undo = freebench.apply(model, Plan(updates=(PlannedUpdate("*"),)))
    optimizer.step(closure)
    undo()
    assert seen == [(True, True), (True, True), (True, False)]
    assert torch.equal(model[0], start - 0.25)


def test_distributed_data_parallel_still_reduces_the_gradients(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model, buckets = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).bfloat16()), []

    def count(_state, bucket):
        buckets.append(future := torch.futures.Future())
        future.set_result(bucket.buffer())
        return future

    model.register_comm_hook(None, count)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    undo = freebench.apply(model, Plan(updates=(PlannedUpdate("*"),)))
    for _ in range(3):
        model(torch.ones(4).bfloat16()).sum().backward()
        optimizer.step()
    undo()
    torch.distributed.destroy_process_group()
    assert len(buckets) == 3


def test_a_weight_without_a_gradient_is_left_alone():
    model = model_with(1, 1)
    model[1].requires_grad_(False)
    optimizer, version = torch.optim.AdamW(model.parameters()), model[1]._version
    undo = freebench.apply(model, Plan(updates=(PlannedUpdate("*"),)))
    trained(model, optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert (model[1] in optimizer.state, model[1]._version) == (False, version)
    undo()


@pytest.mark.parametrize(
    "clear", [lambda own, _: own.zero_grad(), lambda _, x: x.grad.zero_(), lambda _, x: setattr(x, "grad", None)]
)
def test_an_optimizer_sees_its_weights_attributes_and_can_clear_their_gradients(clear):
    class Own(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            (weight,) = self.param_groups[0]["params"]
            weight -= weight.rate * weight.grad
            clear(self, weight)

    model = nn.ParameterList([nn.Parameter(torch.ones(4).bfloat16())])
    model[0].rate, optimizer = 2**-10, Own(model.parameters(), {})
    undo = freebench.apply(model, Plan(updates=(PlannedUpdate("*"),)))
    for _ in range(64):
        model[0].sum().backward()
        optimizer.step()
    undo()
    assert model[0].tolist() == [1 - 64 / 1024] * 4
