"""Wrong Triton kernels and custom operators that pass a test on their own inputs. They were written by a model that
did not know the search.

found   `assert_robust` fails the wrong one, given its reference
alone   it does so without the reference too
false   it fails the sound one, with the reference or without
"""

import functools

import freebench

from . import load

SECONDS = 6


def fails(function, inputs, reference):
    try:
        freebench.testing.assert_robust(function, *inputs(), reference=reference, seconds=SECONDS)
    except AssertionError as error:
        return str(error)
    return ""


def score(folder, reports):
    for path in sorted(folder.glob("*.py")):
        for name, (wrong, sound, reference, inputs) in load(path).CASES.items():
            ask = functools.partial(fails, inputs=inputs)
            marks = {"found": ask(wrong, reference=reference), "alone": ask(wrong, reference=None)}
            marks["false"] = ask(sound, reference=reference) or ask(sound, reference=None)
            reports[name] = {mark: bool(text) for mark, text in marks.items()}
            yield name, reports[name]
