"""Scores freebench on the cases in this folder, through its public API. docs/measurements.md has the figures.

Each scorer in scoring/ defines its marks. Kinds and culprit lines are model-labelled. A change that is to leave all
verdicts alone can be held to that: run with --save before it, and with --against after it.
"""

import argparse
import collections
import importlib
import json
import math
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
SETS = [
    *(f"faults/{each.name}" for each in sorted(HERE.glob("faults/[a-z]*"))),
    "healthy",
    "invariance",
    "kernels",
    "rescue",
    "zoo",
]


def score_set(name: str) -> tuple[dict[str, dict[str, bool]], dict[str, object]]:
    """The marks of each case, and all reports. It needs a process of its own, since some cases compile."""
    os.environ.setdefault("TRITON_INTERPRET", "1")
    warnings.simplefilter("ignore")
    importlib.import_module("torch").set_num_threads(1)
    scorer, reports = importlib.import_module(f"scoring.{name.partition('/')[0]}"), {}
    return dict(scorer.score(HERE / name, reports)), reports


def differences(before: object, after: object, path: str = "") -> Iterator[str]:
    """Numbers may differ in their last digits, since some sums have no fixed order."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from differences(before.get(key), after.get(key), f"{path}/{key}")
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from differences(*pair, f"{path}/{index}")
    elif isinstance(before, float) and isinstance(after, float):
        yield from [] if math.isclose(before, after, rel_tol=1e-4, abs_tol=1e-9) else [f"{path}: {before}, now {after}"]
    elif before != after:
        yield f"{path}: {before}, now {after}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="*", default=[""], help=f"some of {', '.join(SETS)} (default: all)")
    parser.add_argument("--verbose", action="store_true", help="print the marks of each case")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep every report there")
    parser.add_argument("--against", type=Path, metavar="FOLDER", help="exit 1 unless each report equals the one there")
    given = parser.parse_args()
    if unknown := [each for each in given.sets if not any(name.startswith(each) for name in SETS)]:
        parser.error(f"there is no set {unknown[0]!r}; choose among {', '.join(SETS)}")
    names = [name for name in reversed(SETS) if name.startswith(tuple(given.sets))]  # the longest first
    changed = []
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=1) as pool:
        for name, (marks, reports) in zip(names, pool.imap(score_set, names), strict=True):
            totals = collections.Counter(cases=len(marks))
            for case, own in marks.items():
                totals.update({mark: int(is_hit) for mark, is_hit in own.items()})
                if given.verbose:
                    print(f"  {case:40}", *(mark for mark, is_hit in own.items() if is_hit))
            print(f"{name:18}", ", ".join(f"{mark} {count}" for mark, count in totals.items()), flush=True)
            file = f"{name.replace('/', '-')}.json"
            if given.against:
                changed += differences(json.loads((given.against / file).read_text()), reports)
            if given.save:
                given.save.mkdir(parents=True, exist_ok=True)
                (given.save / file).write_text(json.dumps(reports))
    if given.against:
        print(*changed, f"{len(changed)} values differ", sep="\n")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
