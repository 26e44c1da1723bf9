"""Finds the function of a recorded call. A dump may come from anyone, so a name alone calls nothing."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import torch

from freebench._core import _torch
from freebench._engine import native

Function = Callable[..., Any]

_OWNERS = {"Functional": torch.nn.functional, "Torch": torch, "Tensor": torch.Tensor, "VF": _torch.find("_VF")}
_CASTS = {"float", "double", "half", "bfloat16", "bool", "byte", "char", "short", "int", "long"}
_ARBITRARY: dict[str, dict[str, tuple[int, ...]]] = {
    r"_?linalg_eigh": {"forward": (1,), "backward": (0,)},
    r"_?(linalg_)?svd": {"forward": (0, 2), "backward": (0,)},
    r"_?embedding_bag(_forward_only)?": {"forward": (1, 2, 3)},
}
"""The signs of vectors, the gradients that follow from those, and what a kernel only keeps for its backward."""


def is_arbitrary(api: str, stage: str, index: int) -> bool:
    """Whether two right kernels may differ in this result."""
    return any(index in each.get(stage, ()) for name, each in _ARBITRARY.items() if re.fullmatch(name, api))


class Skip(Exception):
    """Why a call cannot be verified."""


@functools.cache
def _aten_names() -> frozenset[str]:
    """Those of the dispatcher. torch.ops.aten also has TorchScript's, some of which write files."""
    names = (re.match(r"aten::(\w+)", each) for each in _torch.require("_dispatch_get_all_op_names")())
    return frozenset(each[1] for each in names if each)


def _dispatched(namespace: str, name: str, overload: str, is_trusted: bool) -> Function:
    if not (
        is_trusted or (namespace == "aten" and name in _aten_names()) or native.has_reference(f"{namespace}.{name}")
    ):
        raise Skip("not a known operator; --import a module that calls register_reference for it")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if not isinstance(packet, _torch.require("OpOverloadPacket")):
        library = "torch_npu" if namespace == "npu" else "its library"
        raise Skip(f"this process has no such operator; --import {library}")
    return getattr(packet, overload) if overload in packet.overloads() else _with_outs_named(packet)


def _with_outs_named(packet: Any) -> Function:
    """Python takes `out=(a, b)` where the schema has a name for each."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        if isinstance(keywords.get("out"), list):
            names = [each.name for each in packet.out._schema.arguments if each.is_out]
            keywords |= dict(zip(names, keywords.pop("out"), strict=True))
        return packet(*arguments, **keywords)

    return call


def _is_arithmetic(method: str) -> bool:
    plain = re.sub(r"^__r(?!shift)", "__", method)
    return (
        method.startswith("__")
        and plain.strip("_") != "call"
        and plain.strip("_") in {each.rstrip("_") for each in operator.__all__}
    )


def _spelt_in_python(owner: str, name: str) -> Function:
    family, _, member = name.partition("_")
    is_nested = owner == "Torch" and family in ("linalg", "fft", "special")
    function = getattr(getattr(torch, family), member, None) if is_nested else getattr(_OWNERS[owner], name, None)
    is_known = (
        name in _aten_names()
        or (owner == "Functional" and function in torch.overrides.get_overridable_functions()[torch.nn.functional])
        or (owner == "Tensor" and (name in _CASTS or _is_arithmetic(name)))
    )
    if not is_known or not callable(function):
        raise Skip("not a known operator")
    return function  # type: ignore[no-any-return]


def function_of(call: str, entry: dict[str, Any], is_trusted: bool) -> Function:
    """`call` is such as "Functional.linear.3". With `is_trusted`, this process has just recorded it."""
    recorded = entry.get("operator", call)
    if recorded is None:
        raise Skip("several operators were recorded under this name; record without msprobe's config")
    found = re.match(r"([A-Za-z_]\w*)\.(\w+)\.(\w+)", str(recorded))
    if not found:
        raise Skip("not a known operator")
    owner, name, overload = found.groups()
    if owner in ("Distributed", "c10d", "_c10d_functional"):
        raise Skip("collective")
    if owner in ("triton", "compiled"):
        raise Skip("a record does not hold its code; use `freebench run`")
    if "empty" in name:
        raise Skip("its result is uninitialised")
    if owner in _OWNERS:
        return _spelt_in_python(owner, name)
    namespace = {"NPU": "npu", "Aten": "aten"}.get(owner, owner)
    return _dispatched(namespace, name.replace("gpu_fusion", "npu_fusion"), overload, is_trusted)
