"""The calls of autograd Functions, whose backwards are written by hand."""

import functools
import inspect
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from freebench._core.failures import counting_failure
from freebench._core.markers import stack_markers
from freebench._core.opaque import source_at
from freebench._engine import native


class _Described(NamedTuple):
    name: str
    backward: native.Source
    arguments: list[str]


_described: weakref.WeakKeyDictionary[type, _Described | None] = weakref.WeakKeyDictionary()
_next = threading.local()
"""The Function whose forward this thread is about to run, with its context."""


def _describe(function: Any) -> _Described | None:
    """None for torch's own."""
    backward = function.vjp if function.backward is torch.autograd.Function.backward else function.backward
    name, names = f"autograd.{function.__name__}", list(inspect.signature(function.forward).parameters)
    names = names[function.setup_context is torch.autograd.Function.setup_context :]
    if str(getattr(backward, "__module__", "")).startswith("torch._library"):  # by register_autograd
        around = inspect.getclosurevars(backward).nonlocals
        backward, op = around["info"]._backward_fn, around["op"]
        if backward is None:
            return None
        name, names = f"{op.namespace}.{op._opname}", [each.name for each in op._schema.arguments]
    code = getattr(inspect.unwrap(backward), "__code__", None)
    if code is None or not stack_markers().is_users(code.co_filename):
        return None
    try:
        below = next(
            i for i, line in enumerate(inspect.getsourcelines(code)[0]) if re.search(r"\b(def|lambda)\b", line)
        )
    except OSError:
        below = 0
    return _Described(name, source_at([(code.co_filename, code.co_firstlineno + below, code.co_name)]), names)


def _tensors(values: Sequence[Any]) -> list[torch.Tensor | None]:
    return [each if isinstance(each, torch.Tensor) else None for each in values]


def _unless_compiled(tell: Callable[[Any], None], tensors: Any) -> None:
    """Compiled autograd traces a node's hooks."""
    if not torch.compiler.is_compiling():
        tell(tensors)


def _begin(described: _Described, context: Any, args: Sequence[Any]) -> native.BackwardCheck | None:
    needs = context.needs_input_grad
    args = args[len(args) - len(needs) :]
    places = [index for index, each in enumerate(args) if isinstance(each, torch.Tensor)]
    if not any(needs) or not context.next_functions:
        return None
    names = [described.arguments[i] if i < len(described.arguments) else f"argument {i}" for i in places]
    inputs, wanted = [args[index] for index in places], [needs[index] for index in places]
    has_own_buffer = [hasattr(each, "main_grad") for each in inputs]  # the name that Megatron and its heirs agree on
    check = native.check_backward(described.name, described.backward, inputs, names, wanted, has_own_buffer)
    if check is not None:
        context.register_prehook(lambda cotangents: _unless_compiled(check.backward_begins, cotangents))
        context.register_hook(lambda gradients, _: _unless_compiled(check.backward_ended, gradients))
    return check


def _wrap_forward(function: Any, described: _Described) -> None:
    """For one call, so that torch.compile never meets the wrapper."""
    own, forward = vars(function).get("forward"), function.forward
    if getattr(forward, "_is_freebenchs", False):  # another thread is about to call it
        return

    @functools.wraps(forward)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if function.forward is wrapper:
            delattr(function, "forward") if own is None else setattr(function, "forward", own)
        check, context = None, vars(_next).pop("context", lambda: None)()
        with counting_failure("autograd Functions"):
            if context is not None and context._forward_cls is function:
                check = _begin(described, context, args)
        outputs = []
        try:
            result = forward(*args, **kwargs)
            outputs = list(result) if isinstance(result, tuple) else [result]
        finally:
            if check is not None:
                check.forward_ended(_tensors(outputs))
        return result

    vars(wrapper)["_is_freebenchs"] = True
    function.forward = staticmethod(wrapper)


def before_forward(original: Callable[..., None], context: Any, *args: Any) -> None:
    """`apply` makes its context first. Unlike `apply` itself, that cannot have been bound before the watch."""
    original(context, *args)
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or not native.is_listening():
        return
    with counting_failure("autograd Functions"):
        function = context._forward_cls
        if function not in _described:
            _described[function] = _describe(function)
        if (described := _described[function]) is not None:
            _next.context = weakref.ref(context)
            _wrap_forward(function, described)
