import functools
import gc

import freebench
import models
import pytest
import torch
from helpers import line_of, python
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


@pytest.fixture
def watch(watch):
    return functools.partial(watch, stage="backward")


def small():
    """Its reciprocal fits float16, and the slope of that does not."""
    return torch.full((4,), 2**-9, dtype=torch.float16, requires_grad=True)


class Steep(nn.Module):
    def forward(self, x):
        return x.reciprocal()  # culprit


def checked_backward(run):
    return {api["api"]: api["checked"] for api in run._report()["apis"] if api["stage"] == "backward"}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("make", [models.llama, models.gpt2, models.resnet])
def test_a_repeat_of_every_backward_flags_nothing(watch, make, precision):
    """msprobe's faults 5 and 6."""
    run, _ = models.train(make, precision, 2, functools.partial(watch, perturb="no_change"))
    assert (run.findings, run.coverage.failed) == ([], {})
    assert run.coverage.checked >= 40
    assert "no gradient in its step" not in run.coverage.skipped


def plain(model, x):
    model(x).backward(torch.ones_like(x))


def by_grad(model, x):
    torch.autograd.grad(model(x).sum(), x)


def reentrant(model, x):
    checkpoint(model, x, use_reentrant=True).sum().backward()


def not_reentrant(model, x):
    checkpoint(model, x, use_reentrant=False).sum().backward()


def input_overwritten_later(model, x):
    y = x.clone()
    z = model(y)
    y.add_(1)  # autograd has saved the result, so it allows this
    z.sum().backward()


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("program", [plain, by_grad, reentrant, not_reentrant, input_overwritten_later])
def test_an_unstable_gradient_is_flagged_at_its_forward_call(watch, program, on_host):
    model = nn.Sequential(Steep())
    with watch(model, save_on_host=on_host) as run:
        program(model, small())
    (finding,) = run.findings
    assert (finding.kind, finding.stage, finding.input, finding.module) == ("overflow", "backward", "self", "0")
    assert (finding.file, finding.line) == (__file__, line_of(Steep))
    assert finding.api.startswith("aten.reciprocal.")


def test_the_real_cotangent_decides(watch):
    with watch() as run:
        torch.log(small()).backward(torch.ones(4).half())
        assert run.findings == []
        torch.log(small()).backward(torch.full((4,), 256.0).half())
        assert len(run.findings) == 1


def test_a_finding_names_the_argument_or_the_item_of_a_list(watch):
    big = torch.full((2, 2), 300.0).half()
    tiny = (torch.ones(2, 2) / 300).half().requires_grad_()
    with watch() as run:
        functional.linear(big.clone().requires_grad_(), weight=tiny).backward(big)
        torch.linalg.multi_dot([big.clone().requires_grad_(), tiny]).backward(big)
    assert [finding.input for finding in run.findings] == ["weight", "tensors[1]"]


def test_in_place_operators_are_checked_even_through_a_view(watch):
    with watch() as run:
        (small() * 1).reciprocal_().sum().backward()
        whole = small().repeat(2, 1)
        whole[1].reciprocal_()
        whole.sum().backward()
    assert [finding.api for finding in run.findings] == [f"aten.reciprocal_.{n}.backward" for n in (0, 1)]


def test_several_outputs_of_which_some_are_unused(watch):
    x = torch.randn(5, 3, 4, requires_grad=True)
    with watch(perturb="no_change") as run:
        _, (hidden, _) = nn.LSTM(4, 4)(x)
        (hidden.sum() + torch.var_mean(x)[1] + x.max(0).values.sum()).backward()
    assert {"aten.lstm", "aten.var_mean", "aten.max"} <= checked_backward(run).keys()
    assert (run.findings, run.coverage.failed) == ([], {})


def test_dropout_has_the_programs_mask_in_every_vjp(watch):
    x = torch.ones(64, dtype=torch.float16, requires_grad=True)
    with watch(ops="dropout") as run:
        y = functional.dropout(x, 0.5)
        y.backward(torch.where(y == 0, 60000.0, 1.0).half(), retain_graph=True)  # overflows under any other mask
        assert run.findings == []
        y.backward(torch.where(y == 0, 1.0, 60000.0).half())
    assert len(run.findings) == 1
    assert checked_backward(run) == {"aten.dropout": 2}


class Scale(torch.autograd.Function):
    backward_calls = 0

    @staticmethod
    def forward(ctx, x, careful):
        ctx.careful = careful
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        Scale.backward_calls += 1
        if ctx.careful:
            return gradient * 1, None
        grown = gradient * 2**17  # culprit
        return grown / 2**17, None


class Custom(nn.Module):
    def forward(self, x, careful):
        return Scale.apply(x, careful)


@pytest.mark.parametrize("careful", [False, True])
@pytest.mark.parametrize("layer", ["improve_precision", "shadow"])
def test_a_custom_backward_that_loses_precision_is_flagged_at_its_line(careful, layer):
    model = nn.ModuleDict({"custom": Custom()})
    x = torch.randn(64).half().requires_grad_()
    Scale.backward_calls = 0
    with freebench.watch(model, perturb=layer) as run:
        model["custom"](x, careful).backward(torch.randn(64).half())
    expected = [] if careful else [("overflow", "backward", "custom", line_of(Scale))]
    assert [(each.kind, each.stage, each.module, each.line) for each in run.findings] == expected
    assert Scale.backward_calls == 1


def test_an_operator_with_no_derivative_is_a_counted_skip(watch):
    x = torch.rand(3, requires_grad=True)
    with watch(perturb="no_change") as run, pytest.raises(RuntimeError, match="not implemented"):
        torch.igamma(x, x.detach()).backward(x.detach())
    assert (run.coverage.skipped["no derivative"], run.coverage.failed) == (1, {})


@pytest.mark.parametrize("ending", ["backward", "graph dies", "step ends"])
def test_saved_inputs_are_let_go(watch, ending):
    with watch(perturb="no_change") as run:
        x = torch.ones(3, requires_grad=True) * 2
        storage = StorageWeakRef(x.untyped_storage())
        y = x + 1  # autograd itself saves nothing for this
        del x
        assert not storage.expired()
        if ending == "backward":
            y.sum().backward()
        elif ending == "graph dies":
            del y
            gc.collect()
        else:
            run.step()
            y.backward(torch.ones(3))
            assert (checked_backward(run), run.coverage.skipped["no gradient in its step"]) == ({}, 2)
        assert storage.expired()


MEMORY = """
import ctypes, sys, torch, freebench
class Info(ctypes.Structure):
    _fields_ = [(str(i), ctypes.c_size_t) for i in range(10)]
libc = ctypes.CDLL(None)
libc.mallinfo2.restype = Info
model = torch.nn.Sequential(*[m for _ in range(4) for m in (torch.nn.Linear(64, 64), torch.nn.ReLU(True))]).bfloat16()
optimizer = torch.optim.AdamW(model.parameters())
with freebench.watch(model, perturb=sys.argv[1], stage="both"):
    for step in range(401):
        model(torch.randn(32, 64).bfloat16()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (200, 400):
            info = libc.mallinfo2()
            print(getattr(info, "7") + getattr(info, "4"))  # bytes in use, on the heap and mapped
"""


@pytest.mark.parametrize("layer", ["bit_noise", "shadow"])
def test_memory_is_flat_over_200_steps(layer):
    early, late = map(int, python("-c", MEMORY, layer).stdout.split())
    assert late - early < 150_000  # each step has 50 kB of activations, and an entry in run.accuracy
