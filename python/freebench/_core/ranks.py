"""Where this process stands in a distributed job."""

import os

import torch


def current_rank() -> int | None:
    """None outside a distributed job."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None
