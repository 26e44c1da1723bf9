"""A large tensor's update is checked on a sample of its values, and says what the whole would."""

import freebench
import pytest
import torch
from helpers import line_of

SHAPE = (600, 500)


def trained(update, dtype, steps=3, weight=None, gradient=None):
    weight = (torch.rand(SHAPE) + 1).to(dtype).requires_grad_() if weight is None else weight
    gradient = torch.randn(weight.shape).to(dtype) if gradient is None else gradient
    with freebench.watch() as run:
        for _ in range(steps):
            weight.grad = None
            (weight * gradient).sum().backward()
            with torch.no_grad():
                update(weight)
            run.step()
    assert (run.coverage.failed, run.coverage.unseen) == ({}, {})
    return run


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize(("dtype", "kinds"), [(torch.float32, []), (torch.bfloat16, ["absorption"])])
def test_adam_loses_a_small_rate_in_bfloat16_alone(dtype, kinds, options):
    weight = (torch.rand(SHAPE) + 1).to(dtype).requires_grad_()
    optimizer = torch.optim.AdamW([weight], 1e-3, **options)
    run = trained(lambda _: optimizer.step(), dtype, weight=weight)
    assert [(each.kind, each.shape) for each in run.findings] == [(kind, SHAPE) for kind in kinds]


def test_the_update_adds_little_to_the_memory():
    weight = torch.rand(SHAPE).requires_grad_()
    optimizer = torch.optim.AdamW([weight], amsgrad=True)
    without = trained(lambda _: None, torch.float32, weight=weight).memory.on_host
    assert trained(lambda _: optimizer.step(), torch.float32, weight=weight).memory.on_host < 1.1 * without


@pytest.mark.parametrize("by_rows", [False, True])
def test_a_compensated_sum_is_quiet(by_rows):
    lost, rate = torch.zeros(SHAPE, dtype=torch.bfloat16), torch.full((SHAPE[0], 1), -1e-3, dtype=torch.bfloat16)

    def update(weight):
        lost.addcmul_(weight.grad, rate) if by_rows else lost.add_(weight.grad, alpha=-1e-3)
        before = weight.clone()
        weight.add_(lost)
        lost.add_(before.sub_(weight))

    assert trained(update, torch.bfloat16).findings == []


def test_a_decay_that_is_lost_beside_a_larger_step_is_quiet():
    def update(weight):
        weight.mul_(1 - 1e-3)
        weight.addmm_(torch.eye(SHAPE[0], dtype=weight.dtype), weight.grad, alpha=-0.2)

    assert trained(update, torch.bfloat16).findings == []


def test_one_overflow_outside_the_sample_is_found():
    squares, gradient = torch.zeros(SHAPE, dtype=torch.float16), torch.ones(SHAPE, dtype=torch.float16)
    gradient[0, 100] = 300

    def update(weight):
        squares.addcmul_(weight.grad, weight.grad)  # culprit

    weight = torch.zeros_like(gradient).requires_grad_()
    (found,) = trained(update, torch.float16, weight=weight, gradient=gradient).findings
    assert (found.kind, found.line, found.step, found.shape) == ("overflow", line_of(update), 0, SHAPE)


def test_an_infinity_that_the_program_keeps_on_purpose_is_quiet():
    best = torch.zeros(SHAPE)
    best[0, 100] = torch.inf
    assert trained(lambda weight: best.add_(weight.grad), torch.float32).findings == []


@pytest.mark.parametrize(("rate", "kinds"), [(0.2, []), (1e-3, ["absorption"])])
def test_a_range_of_a_flat_buffer_gets_a_twin_of_that_range(rate, kinds):
    flat = (torch.rand(20 << 20) + 1).bfloat16()
    weight = torch.ones(1000, dtype=torch.bfloat16, requires_grad=True)
    run = trained(lambda weight: flat[5000:6000].sub_(weight.grad, alpha=rate), torch.bfloat16, weight=weight)
    assert [each.kind for each in run.findings] == kinds
    assert run.memory.on_host + run.memory.on_disk < flat.nbytes / 10


def test_a_sample_that_reaches_a_gradient_makes_its_error_a_lower_bound():
    weight, x = torch.rand(SHAPE).bfloat16().requires_grad_(), torch.rand(SHAPE).bfloat16()
    with freebench.watch() as run:
        (weight * x).sum().backward()
        (weight * (weight.grad / 3)).sum().backward()
    assert run.accuracy[0].lower_bound == ("values that were followed only on a sample",)
