"""Run by test_traces.py on two ranks: twins through each collective, and a trace in which something fails."""

import contextlib
import json
import os
import pathlib
import sys
import warnings

import freebench
import torch
import torch.distributed as dist
from freebench._capture.tracing import channels, crossing
from helpers import same_bits

RANK = int(os.environ["RANK"])


def in_place(collective, **options):
    return lambda x: (collective(x, **options), x)[1]


def into(collective, rows):
    return lambda x: (collective(made := x.new_empty(rows, 8), x), made)[1]


def gathered(x):
    dist.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x)
    return torch.cat(parts)


def at_root(x):
    parts = [torch.zeros_like(x) for _ in range(2)]
    dist.gather(x, parts if RANK else None, 1)
    return torch.cat(parts)


def scattered(x):
    dist.scatter(part := torch.empty_like(x[:2]), list(x.chunk(2)) if RANK else None, 1)
    return part


def uneven(x):
    rows = [[1, 2], [3, 2]][RANK]
    dist.all_to_all_single(made := x.new_empty(sum(rows), 8), x, rows, [[1, 3], [2, 2]][RANK])
    return made


def swapped(x):
    for work in [dist.isend(x, 1 - RANK), dist.irecv(other := torch.empty_like(x), 1 - RANK)]:
        work.wait()
    return other


def in_two_parts(x):
    for each in x.chunk(2):  # the first has changed the storage by the time that the second is sent
        dist.all_reduce(each, async_op=True).wait()
    return x


def functional(x):
    from torch.distributed._functional_collectives import all_reduce

    return all_reduce(x, "sum", dist.group.WORLD).wait()


COLLECTIVES = {
    "sum": in_place(dist.all_reduce),
    "maximum": in_place(dist.all_reduce, op=dist.ReduceOp.MAX),
    "broadcast": in_place(dist.broadcast, src=1),
    "all_gather_into_tensor": into(dist.all_gather_into_tensor, 8),
    "reduce_scatter": into(dist.reduce_scatter_tensor, 2),
    "all_to_all": into(dist.all_to_all_single, 4),
    **{each.__name__: each for each in (gathered, at_root, scattered, uneven, swapped, in_two_parts, functional)},
}


def distances():
    """Of each twin from the same call in float64."""
    x, found = torch.randn(4, 8, generator=torch.Generator().manual_seed(RANK)).bfloat16(), {}
    with freebench.watch(trace=True, quiet=True, out="collectives") as run:
        twins = {name: run._session.wide_value(each(x / 3) * 1) for name, each in COLLECTIVES.items()}
    for name, each in COLLECTIVES.items():
        found[name] = float((twins[name] - each(x.double() / 3)).abs().max())
    return found | {"failed": run.coverage.failed}


def train(out=None, between=lambda _step: None, **options):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16).bfloat16())
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(2, 8, 16).bfloat16()[RANK]
    with freebench.watch(trace=True, quiet=True, out=out, **options) if out else contextlib.nullcontext() as run:
        for step in range(3):
            between(step)
            optimizer.zero_grad()
            model(x).float().square().mean().backward()
            optimizer.step()
    return run, model.module.weight


def survives(out, **options):
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always", freebench.FreebenchWarning)
        run, weight = train(out, **options)
    count = sum(each.category is freebench.FreebenchWarning for each in given)
    steps = [(each.gradient_error, list(each.lower_bound)) for each in run.accuracy]
    return {"is_unchanged": same_bits(weight, train()[1]), "warnings": count, "steps": steps}


def failing(*_):
    raise RuntimeError("planted")


def main():
    seen = {"distances": distances(), "sound": survives("sound")}
    channels.SECONDS = 2
    freebench.register_reference("aten::mm", failing if RANK else None)
    seen["twin fails"] = survives("twin fails")
    freebench.register_reference("aten::mm", None)
    seen["other steps"] = survives("other steps", steps=[1, 2] if RANK else [0, 2])
    if RANK:
        crossing.Crossings.begin = failing
    seen["never answers"] = survives("never answers")
    pathlib.Path(f"rank{RANK}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    if sys.argv[1:]:
        train("killed", between=lambda step: os.kill(os.getpid(), 9) if (step, RANK) == (2, 1) else None)
    main()
    dist.destroy_process_group()
