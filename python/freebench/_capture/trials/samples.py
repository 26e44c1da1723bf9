"""The batches on which a step is tried: some to search on, and others to confirm on."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from freebench._core.nests import map_tensors
from freebench._engine import native

MOST_BATCHES = 8


class Sample(NamedTuple):
    batch: int = 0
    draw: int = 0
    """Above 0, the seed for dropout and the like."""
    is_neighbour: bool = False
    """Whether the batch is changed too."""


def inputs_for(sample: Sample, inputs: Any) -> Any:
    """Also seeds the generators. An input that a gradient passes through stays as it is."""

    def neighbour(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is not torch.Tensor or not tensor.is_leaf:
            return tensor
        return native.neighbour_of(tensor.detach(), sample.draw).requires_grad_(tensor.requires_grad)

    if sample.draw:
        torch.manual_seed(sample.draw)
    return map_tensors(neighbour, inputs) if sample.is_neighbour else inputs


def sample_sets(batches: Sequence[int], size: int, is_random: bool) -> Iterator[list[Sample]]:
    """The set to search on, and then any number of sets to confirm on. Each is made up to `size`."""
    half, draws = (len(batches) + 1) // 2, itertools.count(1)

    def filled(given: Sequence[int], sources: Sequence[int]) -> list[Sample]:
        # Where the step draws random numbers, a batch with another seed is as real as a new one.
        more = zip(range(size - len(given)), itertools.cycle(sources))
        return [*map(Sample, given), *(Sample(each, next(draws), not (is_random and n % 2)) for n, each in more)]

    yield filled(batches[:half], batches[:half])
    yield filled(batches[half:], batches[half:] or batches)
    while True:
        yield filled((), batches[half:] or batches)
