"""Copies of a Triton kernel that compute in a wider dtype, throughout or from one statement on."""

import ast
import copy
import functools
import hashlib
import linecache
import sys
from typing import Any, NamedTuple

from .kernel_source import Function, called_name

_SUFFIX = "_wide"


def _language() -> Any:
    return sys.modules["triton.language"]


def wide_dtype(value: Any, bits: int) -> Any:
    """For one of Triton's dtypes; any other value stays."""
    tl = _language()
    dtype = value.value if isinstance(value, tl.constexpr) else value
    is_narrow = isinstance(dtype, tl.dtype) and dtype.is_floating() and dtype.primitive_bitwidth < bits
    return getattr(tl, f"float{bits}") if is_narrow else value


def _widened(value: Any, dtype: Any, _semantic: Any = None) -> Any:
    """It is called within a kernel: by the interpreter, or by the compiler with its `_semantic`."""
    dtype = getattr(dtype, "value", dtype)
    if not isinstance(value, _language().tensor):
        return wide_dtype(value, dtype.primitive_bitwidth)  # as in y.to(x.dtype)
    if wide_dtype(value.dtype, dtype.primitive_bitwidth) is value.dtype:
        return value
    return value.to(dtype) if _semantic is None else value.to(dtype, _semantic=_semantic)


def _scaled(value: Any, dtype: Any, *factors: Any, _semantic: Any = None) -> Any:
    if isinstance(value, _language().tensor) and value.dtype == getattr(dtype, "value", dtype):
        for factor in factors:
            given = {} if _semantic is None else {"_semantic": _semantic}
            value = value.__mul__(_language().full([], factor, value.dtype, **given), **given)
    return value


def _without_nan(value: Any, _semantic: Any = None) -> Any:
    if not isinstance(value, _language().tensor) or not value.dtype.is_floating():
        return value
    given = {} if _semantic is None else {"_semantic": _semantic}
    return _language().where(value.__eq__(value, **given), value, 0.0, **given)


_BUILTINS = {each.__name__[1:] + _SUFFIX: each for each in (_widened, _scaled, _without_nan)}
for _each in _BUILTINS.values():
    vars(_each)["__triton_builtin__"] = True


class Change(NamedTuple):
    """Statements go by their number in the kernel."""

    first: int | None = None
    """If given, the tensors are still narrow, and only the statements from this one on are widened."""
    at: int | None = None
    """The statement to which the next three apply."""
    shift: int = 0
    """Results are multiplied by this power of 2 and back: they keep their digits, but have a narrower range."""
    error: float = 0.0
    """Operands are off by this much, up and down in turn."""
    only_terms: bool = False
    """Only those of sums and differences are."""
    without_nan: int = -1
    """Up to this statement, NaNs become 0."""


_NO_CHANGE = Change()


def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _Widening(ast.NodeTransformer):
    def __init__(self, function: Function, bits: int, change: Change, numbers: dict[int, int]) -> None:
        """`numbers` are those of the statements, by their lines."""
        self._function, self._bits, self._change, self._numbers = function, bits, change, numbers
        self._is_wide, self._number, self._error = change.first is None, -1, change.error
        loops = (each for each in ast.walk(function.tree) if isinstance(each, ast.For | ast.While))
        names = (each for loop in loops for each in ast.walk(loop) if isinstance(each, ast.Name))
        self._carried = {each.id for each in names if isinstance(each.ctx, ast.Store)}

    def _wide(self) -> ast.expr:
        return _parsed(f"tl{_SUFFIX}.float{self._bits}")

    def _scaled(self, node: ast.expr, *factors: float) -> ast.expr:
        return ast.Call(ast.Name("scaled" + _SUFFIX, ast.Load()), [node, self._wide(), *map(ast.Constant, factors)], [])

    def _result(self, node: ast.expr) -> ast.expr:
        if 0 <= self._number <= self._change.without_nan:
            return ast.Call(ast.Name("without_nan" + _SUFFIX, ast.Load()), [node], [])
        if self._number != self._change.at or not (shift := self._change.shift):
            return node
        halves = shift // 2, shift - shift // 2
        return self._scaled(node, *(2.0 ** (sign * each) for sign in (1, -1) for each in halves))

    def _cast(self, node: ast.expr, operator: ast.operator | None = None) -> ast.expr:
        """An operand."""
        if not self._is_wide or isinstance(node, ast.Constant | ast.List | ast.Starred):
            return node
        is_chosen = not self._change.only_terms or isinstance(operator, ast.Add | ast.Sub)
        if self._error and self._number == self._change.at and is_chosen:
            self._error = -self._error * 0.9
            return self._scaled(node, 1 + self._error)
        if self._change.first is None:
            return node
        return ast.Call(ast.Name("widened" + _SUFFIX, ast.Load()), [node, self._wide()], [])

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.stmt):
            self._number = -1 if hasattr(node, "body") else self._numbers.get(node.lineno, -1)
            self._is_wide = self._change.first is None or self._number >= self._change.first
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            if (callee := self._function.callee(node)) is not None:
                return ast.Name(callee.tree.name + _SUFFIX, ast.Load())
            value = self._function.value_of(node)
            if self._is_wide and wide_dtype(value, self._bits) is not value:
                return self._wide()
        return super().visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_of_dtypes = any(isinstance(self._function.value_of(each), _language().dtype) for each in node.comparators)
        return node if is_of_dtypes else self.generic_visit(node)  # it chooses what to do for the dtype that it has

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        left, right = (self._cast(self.visit(each), node.op) for each in (node.left, node.right))
        return self._result(ast.BinOp(left, node.op, right))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        node.value = self._cast(self.visit(node.value), node.op)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        """A Python number is float32 to Triton, and a value that a loop carries must keep its dtype."""
        self.generic_visit(node)
        text = ast.unparse(node.value).lstrip("-")
        is_number = text.startswith("float(") or ("." in text and text.replace(".", "").isdecimal())
        if self._is_wide and is_number and ast.unparse(node.targets[0]) in self._carried:
            node.value = _parsed(f"tl{_SUFFIX}.full([], {ast.unparse(node.value)}, {ast.unparse(self._wide())})")
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = called_name(node)
        self.generic_visit(node)
        if name not in ("float", "range", "static_range"):
            node.args = [self._cast(each) for each in node.args]
        for keyword in node.keywords:
            if keyword.arg == "dtype":
                keyword.value = self._cast(keyword.value)
        if name == "dot" and self._is_wide:
            kept = [each for each in node.keywords if each.arg not in ("allow_tf32", "input_precision", "out_dtype")]
            node.keywords = [ast.keyword(each.arg, self._cast(each.value)) for each in kept]
            node.keywords += [
                ast.keyword("input_precision", ast.Constant("ieee")),
                ast.keyword("out_dtype", self._wide()),
            ]
        return node if name in ("float", "range", "static_range") else self._result(node)


def _build(function: Function, source: str, callees: dict[str, Any]) -> Any:
    file = f"<frozen freebench kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # Triton reads the source
    names = function.names | callees | _BUILTINS | {"tl" + _SUFFIX: _language()}
    exec(compile(source, file, "exec"), names)
    return type(function.jitted)(names[function.tree.name + _SUFFIX])


def widened_sources(kernel: Function, bits: int, change: Change = _NO_CHANGE) -> dict[Function, str]:
    """The names of the copies end in `_wide`."""
    statements, sources = list(dict.fromkeys(kernel.statements())), {}
    for function in kernel.all_functions:
        numbers = {node.lineno: number for number, (owner, node) in enumerate(statements) if owner is function}
        tree = _Widening(function, bits, change, numbers).visit(copy.deepcopy(function.tree))
        tree.name += _SUFFIX
        sources[function] = ast.unparse(ast.fix_missing_locations(tree)) + "\n"
    return sources


@functools.cache
def widened_kernel(kernel: Function, bits: int, change: Change = _NO_CHANGE) -> Any:
    built: dict[str, Any] = {}
    for function, source in widened_sources(kernel, bits, change).items():
        built[function.tree.name + _SUFFIX] = _build(function, source, built)
    return built[kernel.tree.name + _SUFFIX]
