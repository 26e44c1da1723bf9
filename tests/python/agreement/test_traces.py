"""`same` on the traces of two runs, each in one process."""

import gzip
import json
import math
from pathlib import Path

import freebench
import pytest
import torch
import transformers
from helpers import ROOT, command
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.eps, self.drop = nn.Linear(16, 64), nn.Linear(64, 16), 1e-5, nn.Dropout(0)

    def forward(self, x):
        return x + self.down(self.drop(functional.gelu(self.up(functional.rms_norm(x, (16,), eps=self.eps)))))


def trace(
    out, change=lambda _model: None, passes=1, seed=0, data=0, labels=0, rate=0.1, steps=1, scale=None, wrap=None
):
    torch.manual_seed(seed)
    ids, targets = (
        torch.randint(32, (8, 8), generator=torch.Generator().manual_seed(each)) for each in (data, labels + 9)
    )
    with freebench.watch(trace=True, out=out, quiet=True) as run:
        model = nn.Sequential(nn.Embedding(32, 16), Block(), Block(), nn.Linear(16, 32)).bfloat16()
        change(model)
        model = wrap(model) if wrap else model
        optimizer = torch.optim.AdamW(model.parameters(), rate)
        for _ in range(steps):
            for some, wanted in zip(ids.chunk(passes), targets.chunk(passes), strict=True):
                (functional.cross_entropy(model(some).flatten(0, 1), wanted.flatten()) / (scale or passes)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert run.coverage.failed == {}
    return out


def same(**changes):
    return freebench.same(trace("a"), trace("b", **changes), quiet=True)


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


@pytest.mark.parametrize(
    ("changes", "verdict"), [({}, "identical"), ({"wrap": Wrapper}, "identical"), ({"passes": 4}, "rounding")]
)
def test_the_same_mathematics_is_the_same(changes, verdict):
    result = same(**changes)
    assert (result.verdict, result.holds, result.findings, result.wide_distance) == (verdict, True, [], 0)
    assert (1e-4 < result.distance < 0.1) == (verdict == "rounding")


def test_a_bug_far_below_the_noise_is_named_at_its_module():
    result = same(change=lambda model: setattr(model[2], "eps", 1e-4), passes=2, wrap=Wrapper)
    (finding,) = result.findings
    assert (result.verdict, finding.module, Path(finding.file).name) == ("different", "2", "test_traces.py")
    assert "(module.2 in the second run)" in finding.evidence
    assert result.wide_distance < result.distance / 10


def test_a_factor_is_stated():
    result = same(passes=4, scale=1)
    assert "it is 4 times the first's" in result.findings[0].evidence
    assert result.wide_distance == pytest.approx(3, rel=0.5)


def test_a_bug_in_the_update_alone_is_one():
    assert "differs, although its gradient does not" in same(rate=0.1001).findings[0].evidence


def through_numpy(model):
    model[1].up.register_forward_hook(
        lambda _, __, y: y + torch.from_numpy(y.detach().float().numpy()).to(y) - y.detach()
    )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"seed": 1}, "other weights"),
        ({"data": 1}, "other inputs"),
        ({"labels": 1}, "other targets"),
        ({"change": lambda model: setattr(model[1].drop, "p", 0.1)}, "other random numbers"),
        ({"change": through_numpy}, "could not follow values that passed through NumPy"),
    ],
)
def test_what_cannot_be_told_says_why(changes, reason):
    result = same(**changes)
    assert (result.verdict, result.holds, result.findings) == ("unknown", False, [])
    assert reason in result.remarks[0]


@pytest.mark.parametrize(("passes", "remark"), [(1, "They agree in 3 steps"), (2, "From step 1 on")])
def test_later_steps_are_compared_while_the_weights_are_the_same(passes, remark):
    result = freebench.same(trace("a", steps=3), trace("b", steps=3, passes=passes), quiet=True)
    assert (result.holds, remark in result.summary()) == (True, True)


def test_the_command_has_a_status_for_each_verdict_and_writes_the_page():
    trace("a"), trace("b", passes=2), trace("c", scale=2), trace("d", seed=1)
    with freebench.watch(out="e"):
        torch.ones(2).exp()
    assert [command("same", "a", each).returncode for each in "abcdef"] == [0, 0, 3, 4, 4, 2]
    assert json.loads(command("same", "--json", "a", "c").stdout)["result"]["verdict"] == "different"
    assert "times the first" in Path("freebench-same/report.html").read_text()
    assert "one of the two runs" in command("same", "--out", "a", "a", "b").stderr


@pytest.mark.parametrize(
    ("content", "message"), [(b"{", "no step of a trace"), (b'{"format":2}', "upgrade"), (b'{"format":1}', "damaged")]
)
def test_a_damaged_trace_is_refused(content, message):
    trace("a"), Path(trace("b"), "trace/step0.json.gz").write_bytes(gzip.compress(content))
    with pytest.raises(ValueError, match=message):
        freebench.same("a", "b")


def test_a_later_run_moves_an_earlier_trace_aside():
    trace("a", steps=2), trace("a")
    assert [len(list(Path(each).glob("trace/*.gz"))) for each in ("a", "a/earlier/1")] == [1, 2]


@pytest.mark.parametrize("options", [{"budget": "1%"}, {"ranks": 0}, {"handler": "fix"}, {"ops": "mm"}], ids=str)
def test_a_trace_takes_whole_steps(options):
    with (
        pytest.raises(ValueError, match=f"{next(iter(options))}: a trace follows whole steps"),
        freebench.watch(trace=True, **options),
    ):
        pass


def kept(out, *tensors, name="result"):
    with freebench.watch(trace=True, out=out, quiet=True):
        for each in tensors:
            freebench.keep(name, each())
    return out


@pytest.mark.parametrize("seed", range(4))
def test_a_kept_tensor_may_come_in_parts_and_its_distance_is_about_the_true_one(seed):
    x, noise = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(seed)).bfloat16()
    parts = [lambda each=each: each / 3 for each in x.chunk(4)]
    assert freebench.same(kept("a", lambda: x / 3), kept("b", *parts), quiet=True).verdict == "identical"
    result = freebench.same("a", kept("c", lambda: x / 3 + noise / 3000), quiet=True)
    assert (result.verdict, result.wide_distance) == ("different", pytest.approx(1e-3, rel=0.6))


def test_keep_does_nothing_without_a_trace_but_refuses_bad_arguments():
    with freebench.watch():
        freebench.keep("result", torch.ones(2))
    assert not Path("freebench-out/trace").exists()
    with pytest.raises(ValueError, match="a name and a tensor"):
        freebench.keep(torch.ones(2), "result")


def test_a_trace_holds_no_values_of_weights_or_kept_tensors():
    x = torch.rand(64).double()
    with freebench.watch(trace=True, quiet=True):
        freebench.keep("result", (layer := nn.Linear(64, 64).double())(x))
    text = gzip.decompress(Path("freebench-out/trace/step0.json.gz").read_bytes()).decode()
    assert [each for each in torch.cat([x, layer.bias, layer(x)]).tolist() if repr(each)[:12] in text] == []


def test_the_gap_of_log_probabilities_is_split():
    logits = torch.randn(32, 50).bfloat16()

    def chosen(dtype, temperature):
        return (logits.to(dtype) / temperature).log_softmax(-1)[:, 0]

    kept("a", lambda: chosen(torch.bfloat16, 0.9), name="logprobs")
    kept("b", lambda: chosen(torch.float32, 1), name="logprobs")
    gap = freebench.same("a", "b", quiet=True).log_probabilities["logprobs"]
    real = chosen(torch.float32, 1) - chosen(torch.bfloat16, 0.9)
    wide = chosen(torch.float64, 1) - chosen(torch.float64, 0.9)
    assert (gap.differences, gap.unexplained) == (pytest.approx(real.tolist()), pytest.approx(wide.tolist()))
    assert gap.kl[2] == pytest.approx(float((wide.exp() - 1 - wide).mean()))
    assert (gap.largest_ratio[0], gap.mean[1] < gap.mean[2] / 3) == (pytest.approx(math.exp(real.max())), True)


def test_the_example_of_a_sampler_and_a_trainer(monkeypatch):
    config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("model")
    source = compile((ROOT / "examples/sampler_and_trainer.py").read_text(), "example.py", "exec")

    def traced(out, *arguments):
        monkeypatch.setattr("sys.argv", ["example.py", "--model", "model", *arguments])
        with freebench.watch(trace=True, out=out, quiet=True):
            exec(source, {})
        return out

    assert freebench.same(traced("a", "sample"), traced("b", "score"), quiet=True).holds
    hot = freebench.same("a", traced("c", "score", "--temperature", "1"), quiet=True)
    assert "outputs agree. What was kept as logprobs differs" in hot.findings[0].evidence
    shifted = freebench.same(traced("d", "sample", "--shift", "1"), traced("e", "score"), quiet=True)
    assert (shifted.verdict, shifted.findings[0].module.startswith("transformer")) == ("different", True)


def test_twins_pass_a_loss_scaler():
    def scaled(out, scale):
        torch.manual_seed(0)
        model, x = nn.Linear(16, 16), torch.randn(8, 16)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", scale)
        with freebench.watch(trace=True, out=out, quiet=True):
            with torch.autocast("cpu", torch.float16):
                scaler.scale(model(x).float().square().mean()).backward()
            scaler.step(optimizer)
        return out

    assert freebench.same(scaled("a", 2.0**-8), scaled("b", 2.0**10), quiet=True).verdict == "rounding"
