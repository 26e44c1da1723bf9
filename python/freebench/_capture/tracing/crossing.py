"""Makes a program's collective again, on the twins. See Note [Twins cross collectives] in intercept/trace_host.h."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from freebench._core import _torch
from freebench._core.messages import warn

from .channels import Channel, ChannelError

Received = tuple[torch.Tensor | None, bool]
"""The twins of all results, flat, unless they are exact; and whether every rank has done its part."""
_AVERAGE, _LAST_PLAIN_REDUCTION = 1, 4


@dataclass
class Collective:
    op: str
    step: int
    group: int
    rank: int
    ranks: int
    other: int
    tag: int
    reduction: int
    sent: list[torch.Tensor]
    received: list[list[int]]
    sent_rows: list[int]
    received_rows: list[int]
    has_twin: bool
    is_whole: bool

    @property
    def is_between_two(self) -> bool:
        return self.op in ("c10d.send", "c10d.recv_")

    @property
    def received_count(self) -> int:
        return sum(map(math.prod, self.received))

    def repeat(self, channel: Channel) -> Received:
        """The ranks first agree on what they are at, in a message of one size."""
        flat = torch.cat([each.flatten() for each in self.sent] or [torch.empty(0, dtype=torch.float64)])
        name = zlib.crc32(f"{self.step} {'' if self.is_between_two else self.op}".encode())
        heads = channel.all_gather(torch.tensor([name, self.has_twin, self.is_whole, flat.numel()]))
        names, have_twins, are_whole, counts = heads.T.tolist()
        if set(names) != {name}:
            raise ChannelError("the ranks are not in the same step, or not at the same collective")
        if "reduce" not in self.op and not any(have_twins):
            return None, all(are_whole)
        values = self._exchange(channel, flat, counts)
        if values is None:
            return None, False
        is_for_root = self.op.startswith(("c10d.reduce_", "c10d.gather")) and "scatter" not in self.op
        if (is_for_root and self.rank != self.other) or not self.received:
            return None, all(are_whole)
        return (values, all(are_whole)) if values.numel() == self.received_count else (None, False)

    def _exchange(self, channel: Channel, flat: torch.Tensor, counts: list[int]) -> torch.Tensor | None:
        """None for what cannot be followed, on which all ranks agree."""
        if "alltoall" in self.op:
            return self._all_to_all(channel, flat)
        if self.is_between_two or self.op in ("c10d.broadcast_", "c10d.scatter_"):
            root = 0 if self.is_between_two else self.other
            values = flat if channel.rank == root else flat.new_empty(counts[root])
            channel.finish(channel.group.broadcast(values, root))
            return values.view(self.ranks, -1)[self.rank] if "scatter" in self.op else values
        if len(set(counts)) > 1 or self.reduction > _LAST_PLAIN_REDUCTION:
            return None
        return self._reduce(channel, flat) if "reduce" in self.op else self._gather(channel, flat)

    def _parts_of(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return list(flat.split([each.numel() for each in self.sent], -1))

    def _reduce(self, channel: Channel, flat: torch.Tensor) -> torch.Tensor:
        options = dist.AllreduceOptions()
        kinds = dist.ReduceOp
        options.reduceOp = (kinds.SUM, kinds.SUM, kinds.PRODUCT, kinds.MIN, kinds.MAX)[self.reduction]
        channel.finish(channel.group.allreduce([flat], options))
        if self.reduction == _AVERAGE:
            flat /= self.ranks
        if self.op == "c10d.reduce_scatter_":
            return torch.cat(self._parts_of(flat)[self.rank :: self.ranks])
        if "scatter" in self.op:
            return torch.cat([each.view(self.ranks, -1)[self.rank] for each in self._parts_of(flat)])
        return flat

    def _gather(self, channel: Channel, flat: torch.Tensor) -> torch.Tensor:
        rows = channel.all_gather(flat)
        return torch.cat([each.flatten() for each in self._parts_of(rows)]) if "into" in self.op else rows.flatten()

    def _all_to_all(self, channel: Channel, flat: torch.Tensor) -> torch.Tensor:
        def counts(shapes: list[list[int]], rows: list[int]) -> list[int]:
            if "base" not in self.op:
                return [math.prod(each) for each in shapes]
            return [each * math.prod(shapes[0][1:]) for each in rows or [shapes[0][0] // self.ranks] * self.ranks]

        values, sent = flat.new_empty(self.received_count), [list(each.shape) for each in self.sent]
        splits = counts(self.received, self.received_rows), counts(sent, self.sent_rows)
        channel.finish(channel.group.alltoall_base(values, flat, *splits))
        return values


class Crossings:
    def __init__(self) -> None:
        self._channels: dict[tuple[int, str], Channel] = {}
        self._has_warned = False

    def begin(self, call: Collective) -> Callable[[], Received]:
        if call.op == "c10d.recv_any_source_":
            return lambda: (None, False)
        name = next(name for group, name in _torch.require("_world.pg_names").items() if group._id() == call.group)
        rank, ranks = call.rank, call.ranks
        if call.is_between_two:  # the sender is the first of the two
            is_sender = call.op == "c10d.send"
            pair = (call.rank, call.other) if is_sender else (call.other, call.rank)
            name, rank, ranks = f"{name} {pair} {call.tag}", int(not is_sender), 2
        size = 8 * max(call.received_count, sum(each.numel() for each in call.sent))
        wait = self._channel(call.group, name, rank, ranks).submit(call.repeat, size)
        return lambda: self._result_of(wait) or (None, False)

    def sum_over_job(self, step: int, numbers: list[float]) -> list[float] | None:
        """All ranks must ask."""
        if not dist.is_available() or not dist.is_initialized():
            return numbers

        def add(channel: Channel) -> list[float] | None:
            rows = channel.all_gather(torch.tensor([step, *numbers], dtype=torch.float64))
            return rows.sum(0)[1:].tolist() if (rows[:, 0] == step).all() else None

        channel = self._channel(id(dist.group.WORLD), "job", dist.get_rank(), dist.get_world_size())
        totals: list[float] | None = self._result_of(channel.submit(add))
        return totals

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()

    def _channel(self, group: int, name: str, rank: int, ranks: int) -> Channel:
        if (group, name) not in self._channels:
            self._channels[group, name] = Channel(name, rank, ranks)
        return self._channels[group, name]

    def _result_of(self, wait: Callable[[], Any]) -> Any:
        try:
            return wait()
        except ChannelError as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"trace: the twins no longer follow some collectives ({str(error)[:200]}). The program goes on")
            return None
