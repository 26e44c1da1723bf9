"""Loads the C++ engine, after making sure that it was built for this torch."""

import torch

from ._build import TORCH_VERSION, VERSION

__version__: str = VERSION


def _release(version: str) -> str:
    """2.11.0+cpu and 2.11.0+cu128 have one binary interface."""
    return version.partition("+")[0]


if _release(torch.__version__) != _release(TORCH_VERSION):
    raise ImportError(
        f"freebench was built for torch {TORCH_VERSION}, but this is torch {torch.__version__}. "
        "Build it again with `pip install --force-reinstall --no-deps --no-cache-dir <freebench's folder or git URL>`, "
        f"or go back with `pip install torch=={_release(TORCH_VERSION)}`."
    )

from . import _native as native  # noqa: E402

__all__ = ["__version__", "native"]
