"""One step of a small Llama, cut over the ranks in several ways, each sound and with a bug.

Usage: parallel_job.py WAY... Each way leaves a trace in a folder of its name, and the job asserts that the traced step
is bit-identical to the plain one.
"""

import contextlib
import copy
import os
import sys

import freebench
import torch
import torch.distributed as dist
import transformers
from helpers import assert_same_bits
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
TOKENS = torch.randint(96, (8, 17), generator=torch.Generator().manual_seed(1))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=96, use_cache=False, **sizes)).bfloat16()


def loss_of(logits, tokens):
    return functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def backward(model, tokens):
    loss_of(model(tokens[:, :-1]).logits, tokens).backward()


def single(model):
    return model, lambda: backward(model, TOKENS)


def ddp(model):
    wrapped = nn.parallel.DistributedDataParallel(model)
    return model, lambda: backward(wrapped, TOKENS.chunk(RANKS)[RANK])


def fsdp(model):
    for each in (*model.model.layers, model):
        fully_shard(each, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    return model, lambda: backward(model, TOKENS.chunk(RANKS)[RANK])


def tensor(model):
    columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
    plan = dict.fromkeys(columns, ColwiseParallel())
    plan |= dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], RowwiseParallel())
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    return single(model)


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_backward):
        ctx.in_backward = in_backward
        return x.clone() if in_backward else Summed.over_ranks(x)

    @staticmethod
    def backward(ctx, gradient):
        return Summed.over_ranks(gradient) if ctx.in_backward else gradient, None

    @staticmethod
    def over_ranks(x):
        dist.all_reduce(total := x.clone())
        return total


def sliced(model, forgets=None):
    """As Megatron does it, with plain tensors."""
    for index, mlp in enumerate(each.mlp for each in model.model.layers):
        for linear, dim in (mlp.gate_proj, 0), (mlp.up_proj, 0), (mlp.down_proj, 1):
            linear.weight = nn.Parameter(linear.weight.detach().chunk(RANKS, dim)[RANK].clone())
        if index != forgets:
            mlp.register_forward_pre_hook(lambda _, given: Summed.apply(given[0], True))
        mlp.down_proj.register_forward_hook(lambda _, __, made: Summed.apply(made, False))
    return single(model)


class Stage(nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.model, count = copy.copy(whole.model), len(whole.model.layers) // RANKS
        own = {str(each): whole.model.layers[each] for each in range(RANK * count, (RANK + 1) * count)}
        self.model._modules = {"layers": nn.ModuleDict(own), "rotary_emb": whole.model.rotary_emb}
        if RANK == 0:
            self.model.embed_tokens = whole.model.embed_tokens
        if RANK == RANKS - 1:
            self.model.norm, self.lm_head = whole.model.norm, whole.lm_head

    def forward(self, x):
        x = self.model.embed_tokens(x) if RANK == 0 else x
        turns = self.model.rotary_emb(x, torch.arange(16)[None])
        for layer in self.model.layers.values():
            x = layer(x, position_embeddings=turns)
        return self.lm_head(self.model.norm(x)) if RANK == RANKS - 1 else x


def pipeline(model):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    stage = Stage(model)
    schedule = ScheduleGPipe(PipelineStage(stage, RANK, RANKS, torch.device("cpu")), 4, loss_of)
    return stage, lambda: schedule.step(*[TOKENS[:, :-1]] * (RANK == 0), target=TOKENS if RANK == RANKS - 1 else None)


def with_other_epsilon(way):
    def make(model):
        if way is not tensor or RANK == RANKS - 1:
            model.model.layers[2].post_attention_layernorm.variance_epsilon = 1.1e-6
        return way(model)

    return make


def summing(model):
    model, step = fsdp(model)
    for each in (*model.model.layers, model):
        each.set_force_sum_reduction_for_comms(True)
        each.set_gradient_divide_factor(1)
    return model, step


def one_shard(model):
    model, step = fsdp(model)
    return model, lambda: (step(), model.lm_head.weight.grad.to_local().mul_(1 + (RANK == 1) / 64))


SOUND = {each.__name__: each for each in (single, ddp, fsdp, tensor, sliced, pipeline)}
WAYS = SOUND | {f"{name}_epsilon": with_other_epsilon(each) for name, each in SOUND.items()}
WAYS |= {"summing": summing, "one_shard": one_shard, "unsummed": lambda model: sliced(model, forgets=2)}


def train(way, watch):
    with watch:
        model, step = way(llama())
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        step()
        optimizer.step()
    state = {name: each.data for name, each in model.named_parameters()}
    state |= {f"gradient of {name}": each.grad for name, each in model.named_parameters()}
    return {name: each.to_local() if isinstance(each, DTensor) else each for name, each in state.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    if RANKS > 1:
        dist.init_process_group("gloo")
    for name in sys.argv[1:]:
        traced = train(WAYS[name], freebench.watch(trace=True, out=name, quiet=True))
        if name in SOUND:
            assert_same_bits(traced, train(WAYS[name], contextlib.nullcontext()))
    if RANKS > 1:
        dist.destroy_process_group()
