"""`apply` changes precision, and nothing else. The oracle is the same model without a plan, or in float64."""

import copy
import dataclasses
import pickle

import freebench
import pytest
import torch
from freebench import Plan, PlannedModule
from torch import nn
from torch.utils.checkpoint import checkpoint

WHOLE = Plan((PlannedModule("*"),))


def distance(ours, exact):
    return float((ours.detach().double() - exact.detach().double()).norm() / exact.detach().double().norm())


class Holder:
    def __init__(self):
        self.keys = torch.zeros(6, 8).half()


@dataclasses.dataclass
class Slots:
    keys: torch.Tensor


WRITES = {
    "item": (lambda: torch.zeros(6, 8).half(), lambda cache, key, at: (cache.__setitem__(at, key), cache)[1]),
    "view": (lambda: torch.zeros(6, 8).half(), lambda cache, key, at: (cache[at].copy_(key), cache)[1]),
    "data": (lambda: torch.zeros(6, 8).half(), lambda cache, key, at: (cache.data[at].copy_(key), cache)[1]),
    "append": (list, lambda cache, key, _: (cache.append(key), torch.stack(cache))[1]),
    "dict": (dict, lambda cache, key, at: (cache.update({at: key}), torch.stack([*cache.values()]))[1]),
    "object": (Holder, lambda cache, key, at: cache.keys.index_copy_(0, torch.tensor([at]), key[None])),
    "dataclass": (lambda: Slots(Holder().keys), lambda cache, key, at: cache.keys.index_put_((torch.tensor(at),), key)),
}


class Cached(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.key, self.write = nn.Linear(8, 8), write

    def forward(self, x, cache, at):
        return (self.write(cache, self.key(x), at) @ x).sum()


def kept_in(cache):
    held = cache.values() if isinstance(cache, dict) else getattr(cache, "keys", cache)
    return torch.stack([*held])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_writes_into_a_cache_arrive_in_its_own_dtype(name, mode):
    make, write = WRITES[name]
    plain, x = Cached(write).half().eval(), torch.randn(6, 8).half()
    wide = copy.deepcopy(plain)
    freebench.apply(wide, WHOLE)
    with mode():
        caches = make(), make()
        results = [
            torch.stack([model(x[at], cache, at) for at in range(6)])
            for model, cache in zip((wide, plain), caches, strict=True)
        ]
        assert [each.dtype for each in (results[0], kept_in(caches[0]))] == [torch.float16] * 2
        assert max(distance(*results), distance(*map(kept_in, caches))) < 0.01


@pytest.mark.usefixtures("compiler")
def test_a_compiled_module_writes_its_cache_too():
    class Writes(nn.Linear):
        def forward(self, x, cache):
            cache[1].copy_(super().forward(x))
            return cache.sum()

    model, x, cache = nn.ModuleList([Writes(8, 8)]).half(), torch.randn(8).half(), torch.zeros(2, 8).half()
    freebench.apply(model, Plan((PlannedModule("0"),)))
    with torch.no_grad():
        torch.compile(lambda: model[0](x, cache), backend="aot_eager", fullgraph=True)()
    assert distance(cache[1], nn.functional.linear(x, model[0].weight, model[0].bias)) < 0.01


def test_a_gradient_flows_through_what_is_written_into_an_argument():
    def gradient(model):
        cache = torch.zeros(6, 8).half()
        model(x, cache, 2)
        cache.square().sum().backward()
        return model.key.weight.grad

    plain, x = Cached(lambda cache, key, at: (cache.__setitem__(at, key), key)[1]).half(), torch.randn(8).half()
    wide = copy.deepcopy(plain)
    freebench.apply(wide, WHOLE)
    assert distance(gradient(wide), gradient(plain)) < 0.01


def test_a_write_through_one_argument_shows_in_another():
    class Adds(nn.Module):
        def forward(self, row, whole):
            row.add_(1)
            return whole * 2

    model, whole = Adds(), torch.zeros(2, 2).half()
    freebench.apply(model, WHOLE)
    assert (model(whole[1], whole).tolist(), whole.tolist()) == ([[0, 0], [2, 2]], [[0, 0], [1, 1]])


def test_an_object_keeps_the_dtype_of_each_tensor_that_it_holds():
    class Grows(nn.Module):
        def forward(self, x, cache):
            cache.keys, cache.total = torch.cat([cache.keys, x]), cache.total + x.sum()

    model, cache = Grows(), Holder()
    cache.total = torch.zeros(())
    freebench.apply(model, WHOLE)
    model(torch.ones(1, 8).half(), cache)
    assert (len(cache.keys), cache.keys.dtype, cache.total.dtype) == (7, torch.float16, torch.float32)


def test_a_module_still_writes_its_own_weights():
    plain = nn.Embedding(4, 8, max_norm=0.5).half()
    wide = copy.deepcopy(plain)
    freebench.apply(wide, WHOLE)
    for each in (plain, wide):
        each(torch.tensor([1, 2]))
    assert distance(wide.weight, plain.weight) < 0.01


@pytest.mark.parametrize("kind", [Slots, type("Output", (), {"__init__": Slots.__init__})])
def test_results_within_objects_get_the_programs_dtype(kind):
    class Wraps(nn.Linear):
        def forward(self, x):
            return kind(super().forward(x))

    model = Wraps(4, 4).half()
    freebench.apply(model, WHOLE)
    assert model(torch.ones(4).half()).keys.dtype == torch.float16


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_language_model_generates_with_its_cache(cache):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).half().eval()

    def logits():
        options = {"output_logits": True, "return_dict_in_generate": True, "cache_implementation": cache}
        return torch.cat(model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4, do_sample=False, **options).logits)

    plain = logits()
    freebench.apply(model, Plan((PlannedModule("model.layers.0.self_attn"), PlannedModule("model.layers.1"))))
    assert distance(logits(), plain) < 0.01


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_may_lie_within_a_wide_module(is_reentrant):
    class Block(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=is_reentrant)

    model, x = Block(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).bfloat16(), torch.randn(4, 8).bfloat16()
    exact = copy.deepcopy(model).double()
    freebench.apply(model, WHOLE)
    model(x.requires_grad_()).sum().backward()
    exact(x.double()).sum().backward()
    assert distance(model[0].weight.grad, exact[0].weight.grad) < 2**-8


class TakesTheWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.ModuleList([nn.Linear(32, 32)])

    def forward(self, x, **_):
        return nn.functional.linear(x, self.inner[0].weight)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True), 1)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    ("make", "name"),
    [(encoder, "layers.0.linear1"), (encoder, "layers.0.self_attn.out_proj"), (TakesTheWeight, "inner.0")],
)
@torch.no_grad()
def test_a_fast_path_does_not_bypass_the_plan(make, name):
    def run(model):
        return model(x, src_key_padding_mask=(torch.arange(16) > 13).expand(4, 16))[:, :14]

    model, x = make().eval(), torch.randn(4, 16, 32)
    before, rounded = run(model), copy.deepcopy(model)
    weight = rounded.get_submodule(name).weight
    scale = weight.abs().amax(1, keepdim=True) / 127
    weight.copy_((weight / scale).round() * scale)

    undo = freebench.apply(model, Plan(lowered=((name, "int8_weight_only"),)))
    assert distance(run(model), run(rounded)) < distance(before, run(rounded)) / 10
    assert torch.equal(run(pickle.loads(pickle.dumps(model))), run(model))
    undo()
    assert torch.equal(run(model), before)
