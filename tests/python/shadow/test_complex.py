"""Complex tensors and FFTs have twins like any others."""

import copy

import freebench
import pytest
import torch
from helpers import line_of, same_bits
from torch import nn

HARMLESS = {"view", "factory", "bookkeeping", "not floating", "random"}


def computing(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


class SpectralLoss(nn.Conv1d):
    def __init__(self):
        super().__init__(1, 1, 9, padding=4)

    def forward(self, x):
        made, window = computing(super().forward(x[:, None]))[:, 0], torch.hann_window(64, dtype=computing(x).dtype)
        ours, wanted = (torch.stft(each, 64, window=window, return_complex=True) for each in (made, computing(x)))
        return (ours.abs() - wanted.abs()).square().mean() + (ours.abs() + 1).log().mean()


class LongConvolution(nn.Linear):
    """As in Hyena and the state-space models."""

    def __init__(self):
        super().__init__(256, 256)
        self.kernel = nn.Parameter(torch.randn(256) / 16)

    def forward(self, x):
        spectra = [torch.fft.rfft(computing(each), 512) for each in (super().forward(x), self.kernel)]
        y = torch.fft.irfft(spectra[0] * spectra[1].conj(), 512)[:, :256].to(x.dtype)
        return computing(y * x).square().mean()


class Rotary(nn.Linear):
    def __init__(self):
        super().__init__(256, 256)

    def forward(self, x):
        turns = torch.polar(torch.ones_like(computing(x[0, :128])), computing(x[0, :128]))
        turned = torch.view_as_complex(computing(super().forward(x)).view(-1, 128, 2)) * turns * 1j
        return (turned.conj().imag * turned.real + turned.clone().mul_(turns.conj()).real).square().mean()


def gradient_of(model, x):
    model(x).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("make", [SpectralLoss, LongConvolution, Rotary])
def test_nothing_is_unchecked_and_the_stated_error_is_the_true_one(make, dtype):
    model, x = make().to(dtype), torch.randn(8, 256).to(dtype)
    plain, exact = gradient_of(copy.deepcopy(model), x), gradient_of(copy.deepcopy(model).double(), x.double())
    with freebench.watch(model) as run:
        got = gradient_of(model, x)
    (step,) = run.accuracy
    assert same_bits(got, plain)
    assert (set(run.coverage.skipped) - HARMLESS, run.coverage.failed, run.findings) == (set(), {}, [])
    assert step.gradient_error == pytest.approx(float((got - exact).norm() / exact.norm()), rel=0.05)
    assert (step.lower_bound, step.floor > 0) == ((), True)


def filtered(x, offset):
    shifted = x + offset  # culprit
    return torch.fft.irfft(torch.fft.rfft(shifted.float()) * (torch.arange(129) > 0))


@pytest.mark.parametrize("offset", [0, 300])
def test_an_error_is_followed_through_a_transform_to_its_line(offset):
    x = torch.randn(8, 256).bfloat16()
    with freebench.watch() as run:
        _kept = filtered(x, offset)
    assert [each.line for each in run.findings] == [line_of(filtered)] * (offset > 0)


def test_fix_mode_carries_the_wide_values_through_one():
    x = torch.randn(8, 256).bfloat16()
    with freebench.watch(handler="fix"):
        got = filtered(x, 300)
    torch.testing.assert_close(got.double(), filtered(x.double(), 0).double(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("forgets", [False, True])
def test_a_backward_in_complex_numbers_is_held_to_its_slope(forgets):
    class Turn(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z, turn):
            ctx.turn = turn
            return z * turn

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (ctx.turn if forgets else ctx.turn.conj()), None

    z, turn, other = (torch.randn(64, dtype=torch.complex64) for _ in range(3))
    with freebench.watch() as run:
        (Turn.apply(z.requires_grad_(), turn).conj() * other).real.sum().backward()
    assert [each.kind for each in run.findings] == ["wrong_gradient"] * forgets


def test_vectors_with_arbitrary_phases_are_left_out():
    with freebench.watch() as run:
        _kept = torch.linalg.eig(torch.randn(6, 6)), torch.linalg.svd(torch.randn(6, 6, dtype=torch.complex64))
    assert (run.findings, run.coverage.skipped["complex"]) == ([], 2)
