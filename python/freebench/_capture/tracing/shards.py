"""Where a rank's part of a tensor lies in the whole."""

from typing import Any, NamedTuple

import torch


class Shard(NamedTuple):
    local: torch.Tensor
    whole: list[int]
    offsets: list[int]
    term: list[int]
    """Its coordinates among the ranks whose values are still to be summed."""
    copies: int = 1
    """How many ranks hold the same, as far as the tensor says."""


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """Of a DTensor, or of the result of a functional collective, for which it waits."""
    local: Any = getattr(tensor, "_local_tensor", tensor)
    return local.trigger_wait() if hasattr(local, "trigger_wait") else local  # type: ignore[no-any-return]


def shard_of(tensor: torch.Tensor) -> Shard:
    """One that is cut in any other way than into chunks is taken as a tensor by itself."""
    local, mesh = local_of(tensor), getattr(tensor, "device_mesh", None)
    by_itself = Shard(local, list(local.shape), [0] * local.dim(), [])
    if mesh is None or mesh.get_coordinate() is None:
        return by_itself
    sizes, offsets, term, copies = list(tensor.shape), [0] * tensor.dim(), [], 1
    for placement, index, count in zip(tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True):  # type: ignore[attr-defined]
        if placement.is_partial():
            term.append(index)
        elif placement.is_replicate():
            copies *= count
        elif type(placement).__name__ == "Shard":
            chunk = -(-sizes[placement.dim] // count)
            offsets[placement.dim] += index * chunk
            sizes[placement.dim] = max(0, min(chunk, sizes[placement.dim] - index * chunk))
    if sizes != list(local.shape):
        return by_itself._replace(term=term)
    return Shard(local, list(tensor.shape), offsets, term, copies)
