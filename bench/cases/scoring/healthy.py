"""Healthy programs, each written after a finding that a real library's owner would not act on.

loud  it has a finding of medium or high severity
any   it has a finding. A tiny number that a program keeps may truly be all rounding, so a few low ones are fair
"""

import freebench
import torch

from . import load, reported


def score(folder, reports):
    for path in sorted(folder.glob("*.py")):
        program = load(path)
        torch.manual_seed(0)
        with reported(reports, path.stem) as out, freebench.watch(out=out, quiet=True) as run:
            program.main()
        yield path.stem, {"loud": any(each.severity != "low" for each in run.findings), "any": bool(run.findings)}
