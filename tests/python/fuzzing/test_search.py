"""`fuzz` on functions and modules. Plain torch confirms each witness."""

import json
import pathlib
import random
import runpy

import freebench
import pytest
import torch
from freebench._engine import native
from helpers import assert_same_bits, line_of
from torch.nn import functional


def fuzz(*given, **options):
    return freebench.fuzz(*given, **{"quiet": True, **options})


def pooled(x, keep):
    return (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True)  # culprit


def normalised(x):
    return x * (x * x).mean(-1, keepdim=True).add(1e-3).rsqrt()  # culprit


def distance(x, target):
    return (x - target).square().sum(-1).sqrt()  # culprit


def softened(x, w):
    return (x @ w).exp().add(1).log()  # culprit


def trained(*shape):
    return torch.randn(shape).requires_grad_()


CASES = {
    "padding": (
        pooled,
        lambda x, keep: (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True).clamp_min(1),
        lambda: (torch.randn(4, 6, 8), torch.arange(6) < torch.arange(2, 6)[:, None]),
        "row 0 of `keep` is all zeros",
    ),
    "growth": (
        normalised,
        lambda x: functional.rms_norm(x.float(), x.shape[-1:], eps=1e-3).to(x.dtype),
        lambda: (30 * torch.randn(8, 32).half(),),
        "times as large, but only in row",
    ),
    "likeness": (
        distance,
        lambda x, target: (x - target).norm(dim=-1),
        lambda: (trained(4, 3), torch.randn(4, 3)),
        "row 0",
    ),
    "climb": (
        softened,
        lambda x, w: functional.softplus(x @ w),
        lambda: (torch.randn(4, 1024), torch.randn(1024, 2) / 16),
        "so as to raise the largest value of `matmul`",
    ),
}


def results(function, inputs, dtype=None):
    inputs = [x.detach().to(dtype if x.is_floating_point() else None).requires_grad_(x.requires_grad) for x in inputs]
    result, leaves = function(*inputs), [each for each in inputs if each.requires_grad]
    gradients = torch.autograd.grad(result.sum(), leaves) if leaves else ()
    return torch.cat([each.detach().flatten().double() for each in (result, *gradients)])


@pytest.mark.parametrize("name", CASES)
def test_a_waiting_fault_has_a_true_witness_and_its_sound_version_none(name):
    faulty, sound, make, words = CASES[name]
    inputs = make()
    assert freebench.check(faulty, *inputs) == []
    (finding,) = fuzz(faulty, *inputs).findings
    assert (finding.line, words in finding.change) == (line_of(faulty), True)
    got, true = results(faulty, finding.witness), results(sound, finding.witness, torch.float64)
    assert true.isfinite().all()
    assert not (got - true).norm() < 0.01 * true.norm()
    assert fuzz(sound, *inputs).findings == []


@pytest.mark.parametrize(
    "sound", [lambda x: functional.cross_entropy(8 * x, torch.arange(8)), lambda x: functional.softplus(10 * x)]
)
def test_a_gradient_that_a_change_makes_vanish_is_no_finding(sound):
    assert fuzz(sound, trained(8, 8)).findings == []


def test_a_fault_of_the_given_inputs_is_called_so():
    (finding,) = fuzz(normalised, torch.full([2, 8], 300.0).half().cumsum(1)).findings
    assert finding.change == "the inputs are as given"


def is_symmetric(x):
    return x.equal(x.mT)


LEGAL = {
    "ids": (lambda: torch.randint(5, 90, (3, 7)), lambda x, given: torch.isin(x, given).all()),
    "mask": (lambda: torch.rand(3, 7).lt(0.7).float(), lambda x, _: ((x == 0) | (x == 1)).all()),
    "additive mask": (lambda: torch.rand(3, 7).lt(0.7).float().log(), lambda x, _: ((x == 0) | x.isneginf()).all()),
    "chances": (lambda: torch.rand(3, 7), lambda x, _: 0 <= x.min() <= x.max() <= 1),
    "distributions": (lambda: torch.randn(3, 7).softmax(-1), lambda x, _: x.sum(-1).allclose(torch.ones(3))),
    "their logarithms": (
        lambda: torch.randn(3, 7).log_softmax(-1),
        lambda x, _: x.exp().sum(-1).allclose(torch.ones(3)),
    ),
    "directions": (
        lambda: functional.normalize(torch.randn(3, 7)),
        lambda x, _: x.norm(dim=-1).allclose(torch.ones(3)),
    ),
    "symmetric": (lambda: (a := torch.randn(4, 4)) + a.T, lambda x, _: is_symmetric(x)),
    "negative": (lambda: -3 * torch.rand(2, 3, 4), lambda x, given: 4 * given.min() <= x.min() <= x.max() <= 0),
    "near the end": (lambda: 9000 * torch.randn(3, 7).half(), lambda x, _: x.isfinite().all()),
}


@pytest.mark.parametrize("name", LEGAL)
def test_every_mutation_keeps_an_input_legal(name):
    make, is_legal = LEGAL[name]
    given, chance = make(), random.Random(0)
    values, changes = given, 0
    for mutation in native.mutation_names() * 4:
        start = chance.choice([given, values])
        if made := native.mutate(mutation, start, given, 4, chance.choice([0.3, 1]), chance.randrange(99)):
            values, changes = made[0], changes + 1
            assert (values.dtype, values.shape, bool(is_legal(values, given))) == (given.dtype, given.shape, True), made
    assert changes > 10


def test_offsets_are_left_alone():
    offsets = torch.tensor([0, 3, 7, 12])
    assert not any(native.mutate(each, offsets, offsets, 4, 1, 0) for each in native.mutation_names())


class Tokens(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = torch.nn.Embedding(16, 32), torch.nn.BatchNorm1d(32)
        self.table.weight.data *= 30

    def forward(self, input_ids):
        return self.norm(functional.dropout(normalised(self.table(input_ids)), 0.1))


def test_a_model_of_tokens_gets_larger_weights_and_a_true_margin():
    model, ids = Tokens().half(), torch.randint(16, (12,))
    result = fuzz(model, {"input_ids": ids})
    assert result.findings[0].change.startswith("the weights of table are ")
    margin = result.margins[0]
    assert margin.line == line_of(normalised)
    assert margin.factor == pytest.approx(256 / model.table(ids).abs().max().item(), rel=0.11)
    assert json.loads(pathlib.Path("freebench-out/fuzz.json").read_text())["margins"][0]["factor"] == margin.factor


def test_a_call_that_overflows_without_harm_has_a_margin_below_one():
    x = torch.linspace(-80, 80, 16).half()
    margin = fuzz(lambda x: x.pow(3).tanh(), x, seconds=0.01).margins[0]
    assert margin.factor == pytest.approx(65504 ** (1 / 3) / 80, rel=0.11)


def test_a_singular_point_is_no_finding():
    def log_of_product(x, y):
        return (x * y).sum(-1).square().add(1e-30).log()

    findings = fuzz(log_of_product, trained(4, 64), torch.randn(4, 64)).findings
    assert [each.change for each in findings if "to zero" in each.change] == []


def test_a_mask_at_the_end_of_the_range_has_no_margin():
    mask = torch.full([4, 4], torch.finfo(torch.half).min).half().triu(1)
    margins = fuzz(lambda x: (x + mask).softmax(-1), 4 * torch.randn(4, 4).half(), seconds=0.01).margins
    assert [each for each in margins if each.factor < 100] == []


def test_the_model_its_optimizer_and_the_generators_are_left_as_they_were():
    model, ids = Tokens(), torch.randint(16, (12,))
    optimizer = torch.optim.Adam(model.parameters())

    def step(model, batch):
        model(batch).square().mean().backward()
        optimizer.step()

    def state():
        gradients = [each.grad for each in model.parameters()]
        moments = [each for one in optimizer.state.values() for each in one.values()]
        tensors = (*model.state_dict().values(), *gradients, *moments, ids, torch.get_rng_state())
        return {index: each.clone() for index, each in enumerate(tensors)}

    step(model, ids)
    before = state()
    assert sum(fuzz(model, ids, step=step, seconds=2).tried.values()) > 3
    assert_same_bits(state(), before)


def test_a_search_is_repeated_by_its_seed_and_says_what_it_had_no_time_for():
    inputs = CASES["growth"][2]()
    first, second = (fuzz(normalised, *inputs) for _ in range(2))
    assert (first.tried, first.findings, first.left) == (second.tried, second.findings, {})
    hurried = fuzz(normalised, *inputs, seconds=1e-6)
    assert (hurried.tried, "no time was left for: " in hurried.summary()) == ({}, True)


def test_the_witness_runs_without_freebench(capsys):
    (finding,) = fuzz(pooled, *CASES["padding"][2]()).findings
    script = pathlib.Path("freebench-out", finding.reproducer)
    assert "import freebench" not in script.read_text()
    runpy.run_path(str(script), run_name="__main__")
    assert "8 of 32 values are not finite" in capsys.readouterr().out


def test_a_registered_layer_is_a_mutation_too():
    freebench.register_layer("to_halves", lambda x: (2 * x).round() / 2)
    (finding,) = fuzz(lambda x: 1 / (x - 1.5), 1 + torch.rand(4, 16), perturb="to_halves").findings
    assert finding.change.startswith("`x` has been through the layer to_halves")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reach": 0.5}, "reach: .* got 0.5"),
        ({"seconds": "30"}, "seconds: .* got '30'"),
        ({"reference": 3}, "reference: .* got int"),
        ({"perturb": "absent"}, "perturb: no layer is called 'absent'"),
        ({"step": print}, "step: "),
        ({"tolerence": 1}, "tolerence"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fuzz(torch.exp, torch.randn(4), **options)


def test_what_the_function_raises_on_the_given_inputs_comes_through():
    with pytest.raises(RuntimeError, match="size"):
        fuzz(torch.add, torch.randn(4), torch.randn(3))
