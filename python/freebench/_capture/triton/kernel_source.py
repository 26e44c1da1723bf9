"""What the source of a Triton kernel says: which pointers it writes through, and whether it may run again."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from freebench._core.opaque import Frame

_STORES = ("store", "scatter", "atomic_")
_COMMUNICATES = ("nvshmem", "symm_mem", "multimem", "signal_pad", "pointer_type", "scope='sys'", ".global", ".sys")
_HOLD_NO_ADDRESS = ("dtype", "shape", "type")


def called_name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


class Function:
    """A function under `triton.jit`. Its tree has the lines of its file."""

    def __init__(self, jitted: Any) -> None:
        self.jitted, self.file = jitted, jitted.fn.__code__.co_filename
        lines, first = inspect.getsourcelines(jitted.fn)
        tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1).body[0]
        assert isinstance(tree, ast.FunctionDef)
        self.tree, tree.decorator_list = tree, []
        self.parameters = [each.arg for each in tree.args.args]
        stored = (each for each in ast.walk(tree) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
        self._locals = {*self.parameters, *(each.id for each in stored)}
        self.names = jitted.fn.__globals__ | dict(inspect.getclosurevars(jitted.fn).nonlocals)

    def frame(self, line: int | None = None) -> Frame:
        return self.file, line or self.tree.lineno, self.tree.name

    def value_of(self, node: ast.expr) -> Any:
        """Of a global name, or of an attribute of one. None for anything else."""
        if isinstance(node, ast.Attribute):
            owner = self.value_of(node.value)
            return getattr(owner, node.attr, None) if inspect.ismodule(owner) else None
        return self.names.get(node.id) if isinstance(node, ast.Name) and node.id not in self._locals else None

    def callee(self, node: ast.expr) -> "Function | None":
        """Unless it is Triton's own."""
        value = self.value_of(node)
        is_jitted = isinstance(value, type(self.jitted)) and not value.fn.__module__.startswith("triton.")
        return function_of(value) if is_jitted else None

    def callees(self, node: ast.AST) -> Iterator["Function"]:
        for each in ast.walk(node):
            if isinstance(each, ast.Name | ast.Attribute) and (callee := self.callee(each)) is not None:
                yield callee

    @functools.cached_property
    def all_functions(self) -> list["Function"]:
        """This one and those that it calls, each after its own callees."""
        below = [each for callee in self.callees(self.tree) if callee is not self for each in callee.all_functions]
        return [*dict.fromkeys(below), self]

    @functools.cached_property
    def text(self) -> str:
        return "\n".join(ast.unparse(each.tree) for each in self.all_functions)

    @property
    def communicates(self) -> bool:
        """Or reaches memory that is not among its arguments."""
        return any(word in self.text for word in _COMMUNICATES)

    @property
    def depends_on_bits(self) -> bool:
        """So that it cannot be widened. Assembly with operands of another size may abort the compiler's process."""
        return "bitcast=True" in self.text or "inline_asm_elementwise" in self.text

    def _carried(self, node: ast.AST, sources: dict[str, set[str]]) -> set[str]:
        """The parameters of which an expression may hold an address."""
        if isinstance(node, ast.Name):
            return sources.get(node.id, set())
        is_loaded = isinstance(node, ast.Call) and called_name(node) == "load"
        if is_loaded or (isinstance(node, ast.Attribute) and node.attr in _HOLD_NO_ADDRESS):
            return set()
        return {name for child in ast.iter_child_nodes(node) for name in self._carried(child, sources)}

    def _stored_through(self, call: ast.Call) -> list[ast.expr]:
        given = [*call.args, *(each.value for each in call.keywords)]
        if (callee := self.callee(call.func)) is not None and callee is not self:
            names = [*callee.parameters[: len(call.args)], *(each.arg for each in call.keywords)]
            is_plain = not any(isinstance(each, ast.Starred) for each in call.args)
            return [each for name, each in zip(names, given, strict=False) if name in callee.written or not is_plain]
        if isinstance(call.func, ast.Name) and call.func.id in self.parameters:  # a function that is passed in
            return given
        if not called_name(call).startswith(_STORES):
            return []
        is_method = isinstance(call.func, ast.Attribute) and not inspect.ismodule(self.value_of(call.func.value))
        return [call.func] if is_method else call.args[:1] or given

    @functools.cached_property
    def _sources(self) -> dict[str, set[str]]:
        """For each name, the parameters of which it may hold an address."""
        sources = {name: {name} for name in self.parameters}
        assignments: list[tuple[ast.AST, ast.AST]] = []
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Assign):
                assignments += [(target, node.value) for target in node.targets]
            elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value is not None:
                assignments.append((node.target, node.value))
            elif isinstance(node, ast.For | ast.comprehension):
                assignments.append((node.target, node.iter))
        size = 0
        while size != (size := sum(map(len, sources.values()))):
            for target, value in assignments:
                for name in (each.id for each in ast.walk(target) if isinstance(each, ast.Name)):
                    sources[name] = sources.get(name, set()) | self._carried(value, sources)
        return sources

    def written_in(self, node: ast.AST) -> set[str]:
        calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
        pointers = (each for call in calls for each in self._stored_through(call))
        return {name for each in pointers for name in self._carried(each, self._sources)}

    @functools.cached_property
    def written(self) -> set[str]:
        """All parameters that it writes through, whatever the values; and maybe some that it does not."""
        return self.written_in(self.tree)

    def statements(self) -> Iterator[tuple["Function", ast.stmt]]:
        """The simple ones in their order, each followed by those of the functions that it calls."""
        simple = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)
        for node in sorted((each for each in ast.walk(self.tree) if isinstance(each, simple)), key=lambda x: x.lineno):
            yield self, node
            for callee in self.callees(node):
                yield from callee.statements() if callee is not self else ()

    def accumulates(self, node: ast.stmt) -> bool:
        """Whether it adds to a total within a loop."""
        loops = (each for each in ast.walk(self.tree) if isinstance(each, ast.For | ast.While))
        if not any(node in ast.walk(loop) for loop in loops):
            return False
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp):
            return ast.unparse(node.targets[0]) in map(ast.unparse, (node.value.left, node.value.right))
        return isinstance(node, ast.AugAssign)


_functions: dict[Any, Function] = {}


def function_of(jitted: Any) -> Function:
    if jitted.fn not in _functions:
        _functions[jitted.fn] = Function(jitted)
    return _functions[jitted.fn]
