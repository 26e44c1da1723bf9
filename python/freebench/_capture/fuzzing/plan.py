"""Lists the trials of a search, the likeliest first and all families in turn."""

import itertools
import math
import random
from collections.abc import Iterable, Sequence

from freebench._core.nests import is_floating
from freebench._engine import native

from . import climbs, edits
from .case import EXPANDED, GRADIENT, LAYOUTS
from .edits import Edit
from .margins import Margin
from .subject import Subject

Candidate = tuple[Edit, ...]
REACH = 4.0
_PAIRS = 48
"""How many random pairs of changes are tried after the single ones."""
_MOST_AXES = 8


def _edges(subject: Subject, reach: float, layers: Sequence[str]) -> list[Candidate]:
    given = subject.given.tensors
    names, floating = [*layers, *native.mutation_names()], [i for i, each in enumerate(given) if is_floating(each)]
    singles = [(edits.mutation(subject, reach, name, index),) for name in names for index in range(len(given))]
    alike = [pair for pair in itertools.permutations(floating, 2) if given[pair[0]].shape == given[pair[1]].shape]
    together: list[Candidate] = [
        tuple(edits.mutation(subject, reach, name, index) for index in floating)
        for name in ("larger", "zero row", "smaller", "most row") * (len(floating) > 1)
    ]
    together += [(edits.likeness(subject, reach, *pair, sign),) for sign in (1, -1) for pair in alike]
    return [*singles[: 3 * len(given)], *_in_turn([singles[3 * len(given) :], together])]


def _beyond_usual(subject: Subject, reach: float) -> list[Candidate]:
    """One great step could pass over a fault, to where the reference fails too."""
    rungs = [REACH**power for power in range(2, math.ceil(math.log(reach, REACH)))] + [reach] * (reach > REACH)
    names = ("larger", "most value", "nearly constant", "least row")
    return [
        (edits.mutation(subject, each, name, index),)
        for name in names
        for each in rungs
        for index in range(len(subject.names))
    ]


def _sizes(subject: Subject) -> list[Candidate]:
    """Dimensions of one size may belong together, or not. Only a reference can tell, by refusing the rest."""
    given, by_size = subject.given.tensors, dict[int, list[tuple[int, int]]]()
    for index, tensor in enumerate(given):
        for dim, size in enumerate(tensor.shape):
            by_size.setdefault(size, []).append((index, dim))
    groups = {
        size: axes for size, axes in by_size.items() if size and not any(edits.is_offsets(given[i]) for i, _ in axes)
    }
    changes = [
        (tuple(axes), size, new)
        for choose in (
            lambda n: n - 1,
            lambda _: 1,
            lambda n: 4 * n + 1,
            lambda n: n + 1,
            lambda n: n // 2,
            lambda n: 33 * n,
        )
        for size, axes in groups.items()
        if (new := choose(size)) not in (0, size)
        and max(given[i].numel() * (new / size) ** sum(i == j for j, _ in axes) for i, _ in axes)
        <= max(2**17, 5 * given[axes[0][0]].numel())
    ]
    for size, axes in groups.items() if subject.reference else ():
        some = (each for count in range(1, len(axes)) for each in itertools.combinations(axes[:_MOST_AXES], count))
        changes += [(each, size, new) for each in some for new in (size // 2, size - 1) if new]
    return [(edits.resizing(subject, *each), edits.stale_memory()) for each in dict.fromkeys(changes)]


def _layouts(subject: Subject) -> list[Candidate]:
    indices = [*range(len(subject.names)), *[GRADIENT] * any(subject.wants_gradients)]
    chosen = [(index, name) for name in LAYOUTS for index in indices] + [(GRADIENT, EXPANDED)] * (GRADIENT in indices)
    return [(edits.stale_memory(),), *((edits.layout(subject, *each), edits.stale_memory()) for each in chosen)]


def _larger_weights(subject: Subject, reach: float, margins: Sequence[Margin]) -> list[Candidate]:
    """A line's values come from the weights of its own module, or of one within or beside it."""
    paths = [path for path, each in subject.modules.items() if any(map(is_floating, each.parameters(recurse=False)))]

    def nearness(path: str) -> int:
        parent = path.rpartition(".")[0]
        near = (place for place, each in enumerate(margins) if parent in (each.module, each.module.rpartition(".")[0]))
        return next(near, len(margins))

    return [(edits.larger_weights(reach, each),) for each in sorted(paths, key=nearness)]


def _in_turn(families: Iterable[Sequence[Candidate]]) -> list[Candidate]:
    return [each for turn in itertools.zip_longest(*families) for each in turn if each]


def candidates(
    subject: Subject, reach: float, layers: Sequence[str], margins: Sequence[Margin], seed: int
) -> list[Candidate]:
    """Climbs and larger weights begin where the margins are least."""

    far, usual = _beyond_usual(subject, reach), min(reach, REACH)
    lines = {(each.file, each.line): place for place, each in enumerate(margins)}
    targets = sorted(climbs.targets_of(subject), key=lambda each: lines.get(each[:2], len(lines)))
    climbing: list[Candidate] = [(climbs.climb(subject, usual, each, aim),) for aim in climbs.AIMS for each in targets]
    families = [_edges(subject, usual, layers), _larger_weights(subject, reach, margins), climbing, far]
    if subject.is_kernel:
        trained = [index for index, wants in enumerate(subject.wants_gradients) if wants]
        frozen: list[Candidate] = [(edits.frozen(subject, each),) for each in trained * (len(trained) > 1)]
        families += [_sizes(subject), _layouts(subject), frozen, [(edits.in_float32(),)]]

    chance, names = random.Random(seed), native.mutation_names()

    def drawn() -> Edit:
        return edits.mutation(
            subject, usual, chance.choice(names), chance.randrange(len(subject.names)), chance.getrandbits(30)
        )

    return _in_turn(families) + [(drawn(), drawn()) for _ in range(_PAIRS if subject.names else 0)]
