"""Run by test_distributed.py on two ranks. Each writes what it saw to rank{R}.json."""

import contextlib
import dataclasses
import json
import pathlib

import freebench
import torch
import torch.distributed as dist
from helpers import assert_same_bits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.gain = nn.Linear(16, 32), nn.Linear(32, 16), 1

    def forward(self, x):
        hidden = self.up(x)
        power = (hidden * self.gain).half().square().mean(-1, keepdim=True)  # culprit
        return x + self.down(hidden * (power.float() + 1e-3).rsqrt().to(x.dtype) * self.gain)


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def ddp_in_bfloat16(model):
    return ddp(model.bfloat16())


def fsdp(model):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for each in (*model, model):
        fully_shard(each, mesh=MESH, mp_policy=policy)
    return model


def tensor_parallel(model):
    for block in model:
        parallelize_module(block, MESH, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def train(wrap, name=None, is_faulty=False, count=3, bad_step=None, **options):
    torch.manual_seed(0)
    blocks = nn.Sequential(Block(), Block())
    blocks[1].gain = 1000 if is_faulty and RANK == 1 else 1
    model = wrap(blocks)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.5 / count, momentum=0.9)
    torch.manual_seed(0 if wrap is tensor_parallel else RANK)
    state = {}
    with freebench.watch(out=name, quiet=True, **options) if name else contextlib.nullcontext() as run:
        for step in range(count):
            if (step, RANK) == (bad_step, 1):
                blocks[1].gain = 1e7
            optimizer.zero_grad()
            x = torch.randn(24, 16).to(blocks[0].up.weight.dtype)
            state[f"loss {step}"] = loss = model(x).float().square().mean()
            loss.backward()
            optimizer.step()
    for path, weight in model.named_parameters():
        state |= {path: weight, f"gradient of {path}": weight.grad}
    local = {key: each.to_local() if isinstance(each, DTensor) else each for key, each in state.items()}
    return run, local | {"generator": torch.get_rng_state()}


def seen_by(run):
    operators = sorted({each["api"] for each in run._report()["apis"]})
    findings = [dataclasses.asdict(each) for each in run.findings]
    return {"findings": findings, "coverage": dataclasses.asdict(run.coverage), "operators": operators}


def reduce(name, values, **options):
    with freebench.watch(out=name, quiet=True, **options) as run:
        total = values()
        work = dist.all_reduce(total, async_op=True)
        torch.ones(3).exp()
        work.wait()
        kept = total.float()
    return seen_by(run) | {"sum": kept[0].item()}


def main():
    seen = {}
    uneven = {"ops": ["mul", "addmm"]} if RANK else {"steps": 1, "perturb": "add_noise"}
    for wrap in (ddp, ddp_in_bfloat16, fsdp, tensor_parallel):
        plain = train(wrap)[1]
        ways = {
            "shadow": {},
            "layer": {"perturb": "improve_precision"},
            "uneven": uneven,
            "scan": {"catch_nan": True},
            "record": {"handler": "record", "level": "mix"},
        }
        for way, options in ways.items():
            run, state = train(wrap, f"{wrap.__name__} {way}", **options)
            assert_same_bits(state, plain)
            seen[f"{wrap.__name__} {way}"] = seen_by(run)
        seen[f"{wrap.__name__} faulty"] = seen_by(train(wrap, f"{wrap.__name__} faulty", is_faulty=True)[0])

        late = {"count": 300, "bad_step": 217} if wrap is ddp else {"count": 12, "bad_step": 7}
        seen[f"{wrap.__name__} nan"] = seen_by(train(wrap, f"{wrap.__name__} nan", catch_nan=True, **late)[0])
    try:
        train(ddp, "stopped", count=12, bad_step=7, stop_on_nan=True)
    except FloatingPointError as error:
        seen["stopped"] = str(error)

    noise = torch.rand(64)
    shared = torch.linspace(500, 900, 64)
    sums = {
        "sound": lambda: noise.bfloat16(),
        "overflow": lambda: torch.full((64,), 4e4, dtype=torch.float16),
        "absorption": lambda: torch.full((64,), 0.25 if RANK else 512.0, dtype=torch.bfloat16),
        "cancellation": lambda: (shared * (-1) ** RANK + 5 * noise).bfloat16(),
        "float32": lambda: torch.full((64,), 4e4),
    }
    seen |= {name: reduce(name, values) for name, values in sums.items()}
    seen["overflow layer"] = reduce("overflow layer", sums["overflow"], perturb="no_change")
    reduce("overflow board", sums["overflow"], tensorboard="board")
    seen["recorded"] = reduce("recorded", lambda: torch.full((4,), RANK + 1.0), handler="record")

    with freebench.watch(out="scattered", quiet=True) as run:
        part = torch.zeros(32, dtype=torch.float16)
        dist.reduce_scatter_tensor(part, sums["overflow"]())
        part.neg()
    seen["scattered"] = seen_by(run)
    train(fsdp, "fsdp again", handler="record", level="mix")

    def nan_on_rank_1():
        weight = torch.ones(16, requires_grad=True)
        (weight - RANK).sqrt().mul(0).sum().backward()
        dist.all_reduce(weight.grad)
        return weight.detach().add_(weight.grad)

    with freebench.watch(out="nan", quiet=True) as run:
        kept = nan_on_rank_1()
    seen["nan"] = seen_by(run) | {"is_nan": kept.isnan().all().item()}

    # Rank 1 joins this sum only after rank 0 has ended its watch, so a watch that waited for it would hang.
    for handler in ("check", "record"):
        late, door = torch.ones(16, dtype=torch.bfloat16), dist.new_group()
        with freebench.watch(out=f"late {handler}", quiet=True, handler=handler):
            work = None if RANK else dist.all_reduce(late, async_op=True)
        dist.barrier(door)
        (work or dist.all_reduce(late, async_op=True)).wait()
        seen[f"late {handler}"] = late[0].item()
    pathlib.Path(f"rank{RANK}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    RANK, MESH = dist.get_rank(), init_device_mesh("cpu", (2,))
    main()
    dist.destroy_process_group()
