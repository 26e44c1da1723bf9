"""What a budget checks. How much time it takes is for bench/budget.py, so these allow either none or plenty."""

import freebench
import pytest
import torch
from helpers import assert_same_bits, line_of
from models import llama, train

NEXT_TO_NOTHING = "0.000001%"


def step(weight, scale):
    power = (weight * scale).half().square()  # culprit
    return power.float().sum()


def test_the_first_step_is_checked_and_the_rest_are_counted():
    run, state = train(llama, "float32", 6, lambda model: freebench.watch(model, budget=NEXT_TO_NOTHING))
    assert_same_bits(state, train(llama, "float32", 6)[1])
    assert run.coverage.unseen == {"steps beyond the budget": 5}
    assert "budget: 1 step in full" in run.summary()


@pytest.mark.parametrize("options", [{}, {"perturb": "improve_precision"}])
def test_a_loss_that_turns_non_finite_gets_the_next_step_checked(options):
    weight = torch.ones(4, requires_grad=True)
    with freebench.watch(budget=NEXT_TO_NOTHING, **options) as run:
        for number in range(30):
            step(weight, 300 if number >= 20 else 1).backward()
            weight.grad = None
            run.step()
    assert (run.findings[0].kind, run.findings[0].line, run.findings[0].step) == ("overflow", line_of(step), 21)
    assert "budget: 2 steps in full" in run.summary()


def test_that_holds_when_a_loss_scaler_keeps_every_later_step_from_ending():
    weight = torch.ones(4, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 0.0), torch.amp.GradScaler("cpu", init_scale=2.0)
    with freebench.watch(budget=NEXT_TO_NOTHING) as run:
        for number in range(12):
            loss = step(weight, 300 if number >= 5 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert [finding.line for finding in run.findings[:1]] == [line_of(step)]


def test_a_site_near_overflow_is_returned_to_and_its_fault_found():
    weight, busy = torch.ones(4), torch.randn(64, 64)
    with freebench.watch(budget="10%") as run:
        for number in range(20000):
            for _ in range(20):
                busy.tanh()
            step(weight, 200 if number < 5 else 300).item()
            run.step()
            if number % 100 == 0 and run.findings and "budget" in run.coverage.skipped:
                break
    assert [finding.line for finding in run.findings] == [line_of(step)]
    assert run._report()["sampling"]["partial_steps"] > 0


def test_steps_that_are_left_out_are_counted_and_later_ones_checked():
    with freebench.watch(steps=[3, 5]) as run:
        for _ in range(7):
            kept = step(torch.ones(4), 300)
            run.step()
    assert kept.isinf()
    assert [(finding.step, finding.count) for finding in run.findings] == [(3, 2)]
    assert run.coverage.unseen == {"steps that are filtered": 4}
    assert run.coverage.skipped["filtered"] > 0


@pytest.mark.parametrize(
    ("options", "words"),
    [({"budget": 5}, "5%"), ({"budget": "-1%"}, "-1%"), ({"budget": "5%", "handler": "fix"}, "`steps`")],
)
def test_a_bad_budget_is_refused(options, words):
    with pytest.raises(ValueError, match=f"budget: .*{words}"):
        freebench.watch(**options)
