"""A job that fills its device is checked whole, and never lacks the memory that it would have had alone."""

import functools

import freebench
import pytest
import sized
import torch
from helpers import assert_same_bits, line_of


def with_room(sim, size):
    return sim.setting("capacity", sim.number("allocated").value + int(size))


@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_job_that_takes_nine_tenths_of_the_device_is_checked_whole(dtype, is_faulty, sim):
    train = functools.partial(sized.train, dtype, is_faulty, device=sim.PLAIN, steps=2, foreach=True)
    with sim.counting() as plain:
        _, weights = train()
    with with_room(sim, plain["peak"] / 0.9):
        run, watched = train(watch=freebench.watch)
    assert_same_bits(weights, watched)
    assert run.accuracy[0].gradient_error == pytest.approx(sized.true_error(dtype, is_faulty, sim.PLAIN), rel=0.02)
    assert run.accuracy[0].floor > 0
    assert ([each.lower_bound for each in run.accuracy], run.coverage.failed) == ([(), ()], {})
    assert (run.coverage.twins_dropped, run.coverage.skipped.get("memory limit")) == (0, None)
    culprit = (line_of(sized.Block), f"blocks.{sized.FAULTY}")
    assert [(each.line, each.module) for each in run.findings] == [culprit] * is_faulty
    assert "on the host" in run.summary()


def test_the_cap_holds_for_all_that_freebench_has_on_the_device(sim):
    train = functools.partial(sized.train, torch.bfloat16, True, device=sim.PLAIN, steps=2)
    with sim.counting() as plain:
        train()
    with sim.counting() as watched:
        run, _ = train(watch=functools.partial(freebench.watch, twin_memory=plain["peak"] // 4))
    assert watched["peak"] <= 1.25 * plain["peak"]
    assert [each.line for each in run.findings] == [line_of(sized.Block)]


@pytest.mark.parametrize("make", ["ones", "rand", "outer", "in place"])
def test_the_program_gets_memory_that_twins_hold(make, sim):
    column = torch.ones(3000, 1, device=sim.PLAIN)
    large = {
        "ones": lambda: torch.ones(3000, 3000, device=sim.PLAIN),
        "rand": lambda: torch.rand(3000, 3000, device=sim.PLAIN),
        "outer": lambda: column * column.T,
        "in place": lambda: column.new_empty(0).resize_(3000, 3000),
    }[make]
    with with_room(sim, 42e6), freebench.watch() as run:
        kept = [torch.ones(40_000, device=sim.PLAIN) / 3 for _ in range(20)]  # 3.2 MB, and twice that in twins
        assert large().nbytes == 36e6
        assert run._session.wide_value(kept[0]).cpu().sub(1 / 3).abs().max() < 1e-9
    assert (run.coverage.twins_dropped, run.coverage.failed) == (0, {})


def test_the_programs_own_lack_of_memory_reaches_it(sim):
    with with_room(sim, 1e6), freebench.watch():
        x = torch.ones(1000, 1, device=sim.PLAIN) / 3
        with pytest.raises(torch.OutOfMemoryError):
            x * x.T


@pytest.mark.parametrize("seed", range(4))
def test_a_product_in_blocks_is_the_whole_product(seed, sim):
    torch.manual_seed(seed)
    rows, inner, columns = torch.randint(100, 400, (3,)).tolist()
    bias, left, right = torch.randn(columns), torch.randn(inner, rows).T, torch.randn(inner, columns)
    there = [each.to(sim.PLAIN) for each in (bias, left, right)]
    with freebench.watch(twin_memory="1MB") as run:
        wide = run._session.wide_value(torch.addmm(*there, beta=seed, alpha=0.5)).cpu()
    torch.testing.assert_close(wide, seed * bias.double() + 0.5 * left.double() @ right.double(), rtol=0, atol=1e-12)
