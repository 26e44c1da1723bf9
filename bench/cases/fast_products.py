"""A CPU without 16-bit products takes ten times as long for them. This computes them as a GPU does."""

import contextlib
import warnings
from collections.abc import Iterator

import torch


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.dtype != b.dtype:
        raise RuntimeError(f"mm: expected one dtype, got {a.dtype} and {b.dtype}")
    wide = torch.promote_types(a.dtype, torch.float32)
    return torch.mm(a.to(wide), b.to(wide), out=a.new_empty(len(a), b.shape[1], dtype=wide)).to(a.dtype)


@contextlib.contextmanager
def fast_products() -> Iterator[None]:
    """Within, `mm` on the CPU sums in float32, and rounds once at the end."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl("mm", _product, "CPU")
        yield
