"""Names a call as msprobe does: by the Python spelling that led to it, which the dispatcher does not see."""

import ast
import inspect
import numbers
import os
from collections import Counter
from types import CodeType, FrameType, ModuleType

import executing
import torch

_TORCH = os.path.dirname(torch.__file__)
# The files whose functions msprobe takes as one call, however many operators they run.
_API_FILES = {
    os.path.join(_TORCH, "nn", "functional.py"): "Functional.",
    os.path.join(_TORCH, "functional.py"): "Torch.",
    os.path.join(_TORCH, "_tensor.py"): "Tensor.",
    os.path.join(_TORCH, "distributed", "distributed_c10d.py"): "Distributed.",
    os.path.join(_TORCH, "distributed", "c10d_logger.py"): None,
    os.path.join(_TORCH, "_jit_internal.py"): None,
}
_NAMESPACES = {"torch": "Torch.", "torch.nn.functional": "Functional.", "torch._VF": "VF."}
_BINARY = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.MatMult: "matmul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
}


def _value(node: ast.expr, frame: FrameType) -> object:
    """The value of a literal or a dotted name, found without running any of the program's code; else None."""
    if isinstance(node, ast.UnaryOp):
        return _value(node.operand, frame)
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        is_local = node.id in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars)
        return (frame.f_locals if is_local else frame.f_globals).get(node.id)
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value(node.value, frame), node.attr, None)
    return None


def _of_callee(callee: ast.expr, frame: FrameType) -> str | None:
    if isinstance(callee, ast.Attribute):
        owner = _value(callee.value, frame)
        if isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] == "torch":
            return _NAMESPACES.get(owner.__name__, f"Torch.{owner.__name__.removeprefix('torch.')}_") + callee.attr
    function = _value(callee, frame)
    if inspect.isroutine(function):
        name = getattr(function, "__name__", "")
        for module, prefix in ((torch, "Torch."), (torch.nn.functional, "Functional.")):
            if vars(module).get(name) is function:
                return prefix + name
    if isinstance(callee, ast.Attribute) and hasattr(torch.Tensor, callee.attr):
        return f"Tensor.{callee.attr}"
    return None


def _of_source(frame: FrameType) -> str | None:
    node = executing.Source.executing(frame).node
    if isinstance(node, ast.Call):
        return _of_callee(node.func, frame)
    if isinstance(node, ast.BinOp) and type(node.op) in _BINARY:
        reflected = isinstance(_value(node.left, frame), numbers.Number)
        return f"Tensor.__{'r' * reflected}{_BINARY[type(node.op)]}__"
    if isinstance(node, ast.AugAssign) and type(node.op) in _BINARY:
        return f"Tensor.__i{_BINARY[type(node.op)]}__"
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return "Tensor.__neg__"
    if isinstance(node, ast.Subscript):
        return "Tensor.__setitem__" if isinstance(node.ctx, ast.Store) else "Tensor.__getitem__"
    return None


class Names:
    """Spells and counts the calls of one step at a time."""

    def __init__(self) -> None:
        self._spellings: dict[tuple[CodeType, int, str], str] = {}
        self._counts: Counter[str] = Counter()
        self._running: FrameType | None = None  # held, so that the next call cannot be taken for it

    def end_step(self) -> None:
        self._counts.clear()
        self._running = None

    def of(self, frame: FrameType, op: str) -> str:
        """Such as "Functional.linear.3", for the operator that `frame` is running."""
        namespace, _, name = op.partition(".")
        is_collective = namespace == "c10d"
        outermost, fallback = None, f"Distributed.{name}" if is_collective else f"Torch.{name}"
        while frame.f_code.co_filename in _API_FILES and frame.f_back is not None:
            if prefix := _API_FILES[frame.f_code.co_filename]:
                fallback = prefix + frame.f_code.co_name
            outermost, frame = frame, frame.f_back
        site = (frame.f_code, frame.f_lasti, fallback)
        if site not in self._spellings:
            self._spellings[site] = (None if is_collective else _of_source(frame)) or fallback
        spelling = self._spellings[site]
        if outermost is None or outermost is not self._running:
            self._counts[spelling] += 1
        self._running = outermost
        return f"{spelling}.{self._counts[spelling] - 1}"
