"""A difference that the program only measures is a note; the same difference is a finding once it is used."""

import freebench
import pytest
import torch


def watched(use):
    """Two sound ways to nearly the same square."""
    x = (0.7 * torch.rand(4096) + 1).requires_grad_()

    def difference(x):
        return x * x - (x * (1 + 2**-20)).square()

    with freebench.watch(quiet=True) as run:
        kept = use(difference(x))
    true = difference(x.double())
    assert (difference(x) - true).norm() / true.norm() > 0.01, kept
    return run


@pytest.mark.parametrize(
    "measure",
    [
        lambda residual: residual.abs().max().item(),
        lambda residual: (residual, residual.abs().mean().item()),
        lambda residual: (residual.norm() / 3).item(),
        lambda residual: (residual.abs() / (1e-6 + torch.rand(4096))).max().clip(min=1e-9).item(),
        lambda residual: (residual, torch.allclose(residual, torch.zeros(4096), atol=1e-4)),
        lambda residual: (residual, torch.testing.assert_close(residual, torch.zeros(4096), atol=1e-4, rtol=0)),
    ],
)
def test_a_residual_that_is_only_measured_is_a_note(measure):
    run = watched(measure)
    assert run.findings == []
    assert ["it is a residual" in each.advice for each in run.notes] == [True]


def l1_loss(difference):
    loss = (difference * torch.arange(4096).eq(7)).abs().sum()
    loss.item()
    loss.backward()
    return loss


@pytest.mark.parametrize(
    "use",
    [
        lambda difference: difference,
        lambda difference: difference.tolist(),
        lambda difference: difference.abs().sqrt()[:, None] * torch.ones(8),
        lambda difference: (difference.abs().max().item(), (difference * 1e6).sin()),
        l1_loss,
    ],
)
def test_the_same_difference_is_a_finding_when_it_is_used(use):
    assert [each.kind for each in watched(use).findings] == ["cancellation"]
