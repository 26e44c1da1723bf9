"""Advice on what to lower, against lowering each module in turn."""

import copy
import json
from pathlib import Path

import freebench
import pytest
import torch
from freebench._engine import native
from helpers import ROOT, assert_same_bits, command
from torch import nn


def network():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(8, 32, 3), nn.GELU(), nn.Flatten(), nn.Linear(128, 96), nn.Tanh(), nn.Dropout(0.1),
        nn.Linear(96, 96), nn.SiLU(inplace=True), nn.Linear(96, 64),
    )  # fmt: skip
    return model, torch.randn(48, 8, 4, 4)


def step(model, x):
    y = model(x)
    return y, (y - 1).square().mean()


def results(model, x):
    model.zero_grad()
    with torch.random.fork_rng([]):
        y, loss = step(model, x)
    loss.backward()
    return y.detach(), torch.cat([each.grad.flatten() for each in model.parameters()])


def errors_with(plan, model, x):
    exact = results(model, x)
    undo = freebench.apply(model, plan)
    lowered = results(model, x)
    undo()
    return [float((a - b).norm() / b.norm()) for a, b in zip(lowered, exact, strict=True)]


@pytest.mark.parametrize("to", native.recipes())
def test_each_prediction_is_near_what_lowering_that_module_does(to):
    model, x = network()
    advice = freebench.advise(model, x, to=to, step=step, quiet=True)
    assert sorted(each.module for each in advice.modules) == ["0", "3", "6", "8"]
    assert [each.error for each in advice.modules] == sorted((each.error for each in advice.modules), reverse=True)
    for each in advice.modules:
        output, gradient = errors_with(freebench.Plan(lowered=((each.module, to),)), model, x)
        assert 1 / 2 < each.error / output < 2
        assert 1 / 4 < each.gradient_error / gradient < 4
    assert advice.error <= advice.tolerance
    assert advice.error == pytest.approx(errors_with(advice.plan, model, x)[0], rel=1e-3)


def test_the_losss_change_is_predicted():
    model, x = network()
    (last,) = (each for each in freebench.advise(model.eval(), x, to="int4", step=step).modules if each.module == "8")
    before = step(model, x)[1]
    freebench.apply(model, freebench.Plan(lowered=(("8", "int4"),)))
    assert last.loss_error == pytest.approx(abs(step(model, x)[1] / before - 1).item(), rel=0.2)


def test_an_outlier_and_an_overflow_come_first_and_stay_out_of_the_plan():
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64), nn.Linear(64, 64))
    with torch.no_grad():
        model[0].weight[5] *= 1e6
        model[1].weight[:, 5] /= 1e6
    advice = freebench.advise(model, torch.randn(32, 64), to="int8", quiet=True)
    assert (advice.modules[0].module, advice.modules[0].underflow) == ("1", pytest.approx(63 / 64, abs=0.01))
    assert (advice.plan.lowered, advice.modules[0].loss_error) == ((("0", "int8"), ("2", "int8")), None)
    advice = freebench.advise(model, torch.randn(32, 64), to=torch.float16, quiet=True)
    assert (advice.plan.lowered, advice.modules[0].error) == ((("2", "float16"),), float("inf"))
    assert "(overflows)" in advice.summary()
    assert json.loads(Path("freebench-out/advice.json").read_text())["modules"][0]["error"] == "inf"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_and_the_generator_stay_as_they_were(dtype):
    model, x = network()
    before = copy.deepcopy(model.to(dtype).state_dict()) | {"random": torch.get_rng_state()}
    freebench.advise(model, x.to(dtype), step=step, quiet=True)
    assert_same_bits(model.state_dict() | {"random": torch.get_rng_state()}, before)
    assert all(each.grad is None for each in model.parameters())
    assert not any("forward" in vars(each) for each in model.modules())


def test_a_frozen_model_without_gradients_is_advised_alike():
    model, x = network()
    expected = [each.error for each in freebench.advise(model, x, quiet=True).modules]
    with torch.no_grad():
        advice = freebench.advise(model.requires_grad_(False), x, quiet=True)
        assert not torch.is_grad_enabled()
    assert [each.error for each in advice.modules] == pytest.approx(expected)


def test_the_plan_is_stored_as_format_2_and_the_engine_refuses_it():
    model, x = network()
    advice = freebench.advise(model, x, to=" FP8 ", quiet=True)
    file = Path("freebench-out/lowering.yaml")
    assert (freebench.Plan.load(file), "format: 2" in file.read_text()) == (advice.plan, True)
    with pytest.raises(ValueError, match=r"use freebench\.apply"), freebench.watch(plan=file):
        pass
    assert freebench.advise(model, x, tolerance=1e-6, quiet=True).plan == freebench.Plan()
    assert not file.exists()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(4, 4), {"to": "mxfp5"}, "to: there is no format 'mxfp5'; did you mean"),
        (nn.Linear(4, 4), {"tolerance": 0}, "tolerance: expected"),
        (nn.LayerNorm(4), {}, "nothing can be lowered"),
        (nn.Linear(4, 4), {"step": torch.inference_mode()(lambda model, x: model(x))}, "inference mode"),
    ],
)
def test_bad_input_names_the_way_out(model, options, message):
    with pytest.raises(ValueError, match=message):
        freebench.advise(model, torch.randn(2, 4), **options)


@pytest.mark.release
def test_a_script_is_advised():
    result = command("advise", "--to", "int8", "--tolerance", "10%", ROOT / "examples/lower.py")
    assert (result.returncode, "can go to int8" in result.stderr) == (0, True)
    assert freebench.Plan.load("freebench-out/lowering.yaml").lowered


@pytest.mark.parametrize("is_near_minimum", [False, True])
def test_it_says_when_the_plan_spoils_the_gradient_though_the_output_holds(is_near_minimum):
    model, x = network()
    if is_near_minimum:
        with torch.no_grad():
            model[-1].weight *= 0.1
            model[-1].bias.fill_(1)
    advice = freebench.advise(model, x, to="bfloat16", step=step, tolerance=0.02, quiet=True)
    output, gradient = errors_with(advice.plan, model, x)
    assert (output < 0.02, gradient > 0.02) == (True, is_near_minimum)
    assert ("before you train" in advice.summary()) == is_near_minimum


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 64), nn.Linear(64, 50, bias=False)
        self.mixer = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        logits = self.head(self.mixer(self.embedding(tokens)))
        return logits, nn.functional.cross_entropy(logits.mT, tokens.roll(1, -1))


@pytest.mark.parametrize("limit", [None, 0.01])
def test_a_language_model_is_advised_in_kl_perplexity_and_megabytes(limit):
    model, (*batches, other) = LanguageModel(), torch.randint(50, (5, 16, 32))
    advice = freebench.advise(model, batches=batches, to="int4", tolerance=1, kl=limit)
    exact, losses = model(other)[0].log_softmax(-1), [torch.stack([model(x)[1] for x in batches[2:]])]
    freebench.apply(model, advice.plan)
    losses.append(torch.stack([model(x)[1] for x in batches[2:]]))
    true = (exact.exp() * (exact - model(other)[0].log_softmax(-1))).sum(-1).mean().item()
    lowered = [each for each in advice.modules if (each.module, "int4") in advice.plan.lowered]
    assert (len(lowered) == 3, advice.confirmed_on) == (limit is None, 2)
    assert [advice.predicted_kl, advice.kl] == pytest.approx([true, true], rel=0.15)
    assert sum(each.kl for each in lowered) == pytest.approx(true, rel=0.3)
    assert advice.kl <= (limit or 1)
    assert advice.perplexity == pytest.approx([each.mean().exp().item() for each in losses], rel=1e-4)
    values = sum(model.get_submodule(each.module).weight.numel() for each in lowered if each.module != "head")
    assert advice.megabytes * 1e6 == pytest.approx(values * (4 - 4 / 8 - 4 / 32))


def test_a_limit_on_the_kl_is_refused_for_a_model_without_logits():
    with pytest.raises(ValueError, match="kl: the step gives no logits"):
        freebench.advise(*network(), kl=0.01)
