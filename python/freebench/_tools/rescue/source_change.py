"""Spells a repair of a few lines as casts in the source, and runs the step with that source to see that it is one."""

import ast
import gc
import linecache
import re
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from freebench._capture.trials.samples import Sample
from freebench._capture.trials.trial import Trial
from freebench._core.nests import is_floating
from freebench._core.plans.statements import SIMPLE, Statement, scope_of
from freebench._core.plans.wide_forward import is_narrower
from freebench._core.plans.wide_lines import users_frame
from freebench._core.sources import name_of
from freebench._engine import native

from .experiments import Experiments
from .result import Errors, SourceChange

_MOST_STATEMENTS = 3
_METHODS = {"float32": "float", "float64": "double", "bfloat16": "bfloat16"}
Insertion = tuple[int, int, str]
"""A line, a column in bytes, and the text that goes there."""


def _operands(node: ast.AST) -> Iterator[ast.Name | ast.Attribute]:
    """The names and dotted names that it reads, the longer first."""
    for each in ast.walk(node):
        if isinstance(each, ast.Name | ast.Attribute) and isinstance(each.ctx, ast.Load):
            yield from [each] if re.fullmatch(r"[\w.]+", ast.unparse(each)) else []


def _nodes(statements: Sequence[Statement]) -> list[Any]:
    starts = {each.first for each in statements}
    nodes = ast.walk(scope_of(statements[0].file, statements[0].first))
    return sorted(
        (each for each in nodes if isinstance(each, SIMPLE) and each.lineno in starts), key=lambda x: x.lineno
    )


class _NotesOperands(TorchFunctionMode):
    def __init__(self, statements: Sequence[Statement], dtypes: dict[str, str]) -> None:
        super().__init__()
        self._file, self._nodes, self._dtypes = statements[0].file, _nodes(statements), dtypes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = users_frame()
        for node in self._nodes if frame.f_code.co_filename == self._file else ():
            for operand in _operands(node) if node.lineno <= frame.f_lineno <= node.end_lineno else ():
                first, *attributes = (name := ast.unparse(operand)).split(".")
                value = frame.f_locals.get(first, frame.f_globals.get(first))
                for each in attributes:
                    value = None if isinstance(value, torch.Tensor) else getattr(value, each, None)
                if isinstance(value, torch.Tensor) and is_floating(value):
                    self._dtypes[f"{node.lineno} {name}"] = str(value.dtype).removeprefix("torch.")
        return func(*args, **(kwargs or {}))


class OperandSurvey(Trial):
    """Notes the dtypes of the tensors that some statements name."""

    def __init__(self, statements: Sequence[tuple[str, int, int]], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._statements = [Statement(*each) for each in statements]

    def begin(self, model: torch.nn.Module) -> None:
        self._stack.enter_context(torch.compiler.set_stance("force_eager"))
        super().begin(model)
        self._stack.enter_context(_NotesOperands(self._statements, self.values.survey.setdefault("dtypes", {})))


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _codes_in(each)


class WithSource(Trial):
    """Runs with the functions of one file as `source` has them, on the same lines."""

    def __init__(self, file: str, source: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._file, self._source = file, source

    def begin(self, model: torch.nn.Module) -> None:
        old, new = (
            _codes_in(compile(each, self._file, "exec", dont_inherit=True))
            for each in ("".join(linecache.getlines(self._file)), self._source)
        )
        pairs = zip(old, new, strict=True)
        changed = {(a.co_name, a.co_firstlineno): b for a, b in pairs if a.co_code != b.co_code}
        for each in gc.get_objects():
            if type(each) is FunctionType and (code := each.__code__).co_filename == self._file:
                self._stack.callback(setattr, each, "__code__", code)
                each.__code__ = changed.get((code.co_name, code.co_firstlineno), code)
        super().begin(model)


def _insertions(statements: Sequence[Statement], dtypes: dict[str, str], wide: str) -> Iterator[Insertion]:
    """A result stays wide if only these statements read it."""
    scope, nodes = scope_of(statements[0].file, statements[0].first), _nodes(statements)
    names = [each for each in ast.walk(scope) if isinstance(each, ast.Name)]
    assigned = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    staying: set[str] = set()
    back = ""
    for node in nodes:
        for operand in _operands(node.value):
            dtype = dtypes.get(f"{node.lineno} {(name := ast.unparse(operand))}")
            if dtype and name not in staying and is_narrower(getattr(torch, dtype), getattr(torch, wide)):
                yield operand.end_lineno or 0, operand.end_col_offset or 0, f".{_METHODS[wide]}()"
                if name not in assigned and not back.endswith(".dtype"):
                    back = f"{name}.dtype"
                back = back or f"torch.{dtype}"
        target = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else ""
        reads = [each.lineno for each in names if each.id == target and each.lineno > node.end_lineno]
        if reads and all(any(each.first <= line <= each.last for each in statements) for line in reads):
            staying.add(target)
            continue
        staying.discard(target)
        needs_brackets = not isinstance(node.value, ast.Call | ast.Subscript | ast.Attribute | ast.Name)
        yield node.value.lineno, node.value.col_offset, "(" * needs_brackets
        yield node.value.end_lineno, node.value.end_col_offset, ")" * needs_brackets + f".to({back})"


def source_change(
    experiments: Experiments, statements: Sequence[Statement], wide: str, samples: Sequence[Sample], tolerance: float
) -> SourceChange | None:
    """None unless the step with the changed source is within the tolerance on the samples."""
    if not 0 < len(statements) <= _MOST_STATEMENTS or len(_nodes(statements)) != len(statements):
        return None
    file, places = statements[0].file, [(each.file, each.first, each.last) for each in statements]
    survey = experiments.attempt("reading the lines", samples[:1], kind=OperandSurvey, statements=places)[0].survey
    old = linecache.getlines(file)
    new = [each.encode() for each in old]
    insertions = list(enumerate(_insertions(statements, survey.get("dtypes", {}), wide)))
    for _, (line, column, text) in sorted(insertions, key=lambda each: (each[1][:2], each[0]), reverse=True):
        new[line - 1] = new[line - 1][:column] + text.encode() + new[line - 1][column:]
    source = b"".join(new).decode()
    outcomes = experiments.attempt("trying the source change", samples, kind=WithSource, file=file, source=source)
    for sample, outcome in zip(samples, outcomes, strict=True):
        if not Errors(*native.deviation(outcome, experiments.wide[sample])[:-1]).worst <= tolerance:
            return None
    pairs = enumerate(zip(old, map(bytes.decode, new), strict=True), 1)
    return SourceChange(name_of(file), tuple((line, a.strip(), b.strip()) for line, (a, b) in pairs if a != b))
