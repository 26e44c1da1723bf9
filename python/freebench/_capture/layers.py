"""Layers written in Python."""

from collections.abc import Callable

import torch

from freebench._engine import native


def register_layer(name: str, perturb: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
    """Make `name` a value of the option `perturb`.

    `perturb` gets a copy of each floating input of a call in turn. It returns the tensor to use in the second run,
    of the same shape, or None to leave that input alone. It may write into the copy and draw random numbers:
    neither reaches the program.
    """
    if not callable(perturb):
        raise TypeError(f"register_layer: expected a function from tensor to tensor, got {perturb!r}")
    native.register_layer(name, perturb)
