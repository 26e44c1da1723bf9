"""References written in Python."""

from collections.abc import Callable
from typing import Any

import torch

from freebench._engine import native


def register_reference(op: object, reference: Callable[..., Any] | None) -> None:
    """Say how to compute an operator that has no wide kernel, or must not run twice.

    `op` is a name such as "mylib::fused_norm", or the operator itself. `reference` is called as the operator was, but
    with wider floating tensors, and returns the same results; one that is None is not compared. It may write only
    into the arguments that the operator writes. None takes a reference back.
    """
    name = next((getattr(op, key) for key in ("_qualname", "_qualified_op_name", "_name") if hasattr(op, key)), op)
    namespace, _, short = str(name).replace("::", ".").partition(".")
    short = short.partition(".")[0]
    if not short or not hasattr(getattr(torch.ops, namespace), short):
        raise ValueError(
            f"register_reference: there is no operator {op!r}. Name it as in 'mylib::fused_norm', "
            "after its library has been imported"
        )
    if reference is not None and not callable(reference):
        raise TypeError(f"register_reference: expected a function or None, got {reference!r}")
    native.register_reference(f"{namespace}::{short}", reference)
