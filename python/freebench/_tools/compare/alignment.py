"""Pairs the calls of two records, although either may have calls that the other lacks."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from freebench._core.dumps import Call, Dump, Tensor, module_path
from freebench._engine import native

Pair = tuple[int | None, int | None]

_SPELLINGS = {"truediv": "div", "cross_entropy_loss": "cross_entropy", "allreduce": "all_reduce", "dense": "linear"}
_REFLECTED = re.compile(r"__[ri](add|sub|mul|truediv|matmul|pow)__")
_TENSOR_KEYS: tuple[Callable[[Tensor], object], ...] = (
    lambda each: (each.slot, each.shape),
    lambda each: each.shape,
    lambda each: tuple(sorted(each.shape)),
    lambda each: each.slot,
)


class Renames:
    """From the first run's module paths, or any dotted part of them, to the second's."""

    def __init__(self, file: Path | None) -> None:
        self._new_names = dict(native.load_renames(file)) if file else {}
        self.unused = set(self._new_names)
        longest_first = sorted(map(re.escape, self._new_names), key=len, reverse=True)
        self._pattern = re.compile(rf"(?<![^.])(?:{'|'.join(longest_first)})(?![^.])")

    def __call__(self, name: str) -> str:
        return self._pattern.sub(self._replace, name) if self._new_names else name

    def _replace(self, old: re.Match[str]) -> str:
        self.unused.discard(old[0])
        return self._new_names[old[0]]


def _identity(name: str, module: str | None) -> tuple[str, str, str | None]:
    """Its sort, what it does, and where: without its count, which one extra call shifts, or its maker's spelling."""
    stage = next((each for each in ("backward", "parameters_grad", "debug") if f".{each}" in name), "forward")
    if (path := module_path(name)) is not None:
        kind = name.partition(f".{stage}")[0].rpartition(".")[2].lower()
        return f"module {stage}", _SPELLINGS.get(kind, kind), path
    parts = name.split(".")
    if stage == "debug" or len(parts) < 2:
        return stage, name, None
    operator = _REFLECTED.sub(r"\1", parts[1]).strip("_").lower()
    return stage, _SPELLINGS.get(operator, operator), module


def _keys(call: Call, renamed: Renames, with_modules: bool) -> tuple[int, ...]:
    """From the strictest to the loosest."""
    module = renamed(call.module) if with_modules and call.module is not None else None
    sort, action, place = _identity(renamed(call.name), module)
    shapes = tuple(each.shape for each in call.outputs)
    signature = (tuple(each.shape for each in call.inputs), shapes, call.constants)
    values = repr([(each.statistics, each.checksum) for each in call.outputs])
    keys = [
        (action, place, signature, values),
        (action, place, signature),
        (action, place),
        (action, shapes),
        (place, shapes, call.inputs[0].shape if call.inputs else None),  # one operator has taken another's place
    ]
    return tuple(hash((sort, *key)) for key in keys)


def _aligned(
    a: Sequence[tuple[int, ...]], b: Sequence[tuple[int, ...]], left: range, right: range, level: int
) -> Iterator[Pair]:
    """What agrees by a strict key is paired first; the gaps between are then tried with the next."""
    from rapidfuzz.distance import Levenshtein  # only a comparison needs it

    if not left or not right or level == len(a[0]):
        yield from ((index, None) for index in left)
        yield from ((None, index) for index in right)
        return
    i = j = 0
    for block in Levenshtein.opcodes([a[k][level] for k in left], [b[k][level] for k in right]).as_matching_blocks():
        yield from _aligned(a, b, left[i : block.a], right[j : block.b], level + 1)
        i, j = block.a + block.size, block.b + block.size
        yield from zip(left[block.a : i], right[block.b : j], strict=True)


def _with_moved(pairs: list[Pair], a: Dump, b: Dump) -> list[Pair]:
    """A call that each record has alone, with one name and one shape, has only moved. It takes the later place."""
    waiting: dict[object, int] = {}
    for position, (i, j) in enumerate(pairs):
        if i is not None and j is not None:
            continue
        call = b[j or 0] if i is None else a[i]
        key = call.name.replace("parameters_grad.0", "parameters_grad"), call.inputs[0].shape if call.inputs else None
        if (earlier := waiting.pop((i is not None, key), None)) is None:
            waiting[i is None, key] = position
        else:
            pairs[position] = (pairs[earlier][0], j) if i is None else (i, pairs[earlier][1])
            pairs[earlier] = (None, None)
    return [pair for pair in pairs if pair != (None, None)]


def align(a: Dump, b: Dump, renamed: Renames) -> list[Pair]:
    """In the order of both records. An index is None where that one lacks the call."""
    with_modules = all(len(each) and each[0].module is not None for each in (a, b))
    left = [_keys(call, renamed, with_modules) for call in a]
    as_they_are = Renames(None)
    right = [_keys(call, as_they_are, with_modules) for call in b]
    if a.head.get("framework", "pytorch") != b.head.get("framework", "pytorch"):
        # They split a layer into other calls, so what is in one place need not compute one thing.
        left, right = ([keys[:-1] for keys in each] for each in (left, right))
    return _with_moved(list(_aligned(left, right, range(len(a)), range(len(b)), 0)), a, b)


def pair_tensors(a: list[Tensor], b: list[Tensor]) -> Iterator[tuple[Tensor | None, Tensor | None]]:
    """By name where it can. msprobe orders some of them otherwise, so next by shape, turned or not."""
    partners: dict[int, int] = {}
    for key in _TENSOR_KEYS:
        free: dict[object, list[int]] = {}
        for j in sorted(set(range(len(b))) - set(partners.values()), reverse=True):
            free.setdefault(key(b[j]), []).append(j)
        for i, tensor in enumerate(a):
            if i not in partners and free.get(key(tensor)):
                partners[i] = free[key(tensor)].pop()
    yield from ((tensor, b[partners[i]] if i in partners else None) for i, tensor in enumerate(a))
    yield from ((None, b[j]) for j in sorted(set(range(len(b))) - set(partners.values())))
