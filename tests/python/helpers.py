import inspect
import json
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
LAYERS = ["shadow", "add_noise", "bit_noise", "change_value", "improve_precision", "no_change", "to_cpu"]


def line_of(source, mark="# culprit"):
    """The number of the marked line in a function, class or module."""
    lines, first = inspect.getsourcelines(source)
    return max(first, 1) + next(index for index, line in enumerate(lines) if line.rstrip().endswith(mark))


def same_bits(a, b):
    as_bytes = [tensor.detach().contiguous().flatten().view(torch.uint8) for tensor in (a, b)]
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*as_bytes)


def assert_same_bits(these, those):
    assert these.keys() == those.keys()
    assert [name for name in these if not same_bits(these[name], those[name])] == []


def overflowing():
    """A float16 tensor whose square overflows."""
    return torch.tensor([1.0, 300.0], dtype=torch.float16)


def read_report(folder="freebench-out"):
    return json.loads(Path(folder, "report.json").read_text())


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )


def command(*arguments, **options):
    return python("-m", "freebench", *arguments, **options)
