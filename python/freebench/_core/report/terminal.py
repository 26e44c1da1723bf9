"""The end of a run on the terminal: colour, and what to run next."""

import os
import pathlib
import re
import shlex
import sys
from collections.abc import Sequence

from .results import Finding

_COLOURS = {r"\(high\)": "31", r"\(medium\)": "33", r"\(low\)": "34", r"^freebench: .*": "1", r"(?<=\d\. )\S+:\d+": "1"}


def coloured(text: str) -> str:
    """Without the control characters that a module's or a file's name may hold, and in colour on a terminal."""
    text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f]", "?", text)
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        for pattern, code in _COLOURS.items():
            text = re.sub(pattern, f"\x1b[{code}m\\g<0>\x1b[0m", text, flags=re.MULTILINE)
    return text


def next_steps(findings: Sequence[Finding], page: pathlib.Path, out: pathlib.Path, program: Sequence[str] = ()) -> str:
    """`program` is the script and its arguments, if they are known."""
    lines = [f"  page: {page}"]
    if reproducer := next((finding.reproducer for finding in findings if finding.reproducer), None):
        how = "python" if reproducer.endswith(".py") else "freebench replay"
        lines.append(f"  replay the call: {how} {shlex.quote(str(out / reproducer))}")
    if findings and findings[0].layer == "catch_nan":
        how = f"freebench run --steps {findings[0].step} {shlex.join(program)}" if program else "watch(steps=...)"
        lines.append(f"  if it comes again, find its cause: {how}")
    elif findings and not findings[0].wide_run_shares_it and findings[0].kind != "quantization":
        step = f"--step {findings[0].step} " if findings[0].step else ""
        how = (
            f"freebench rescue {step}{shlex.join(program)}"
            if program
            else "freebench.rescue(model, batches=..., step=...)"
        )
        needs_optimizer = not program and "weight" in findings[0].reached
        lines.append(f"  find the cheapest repair: {how}{', with the optimizer within step' * needs_optimizer}")
    return "\n".join(lines) + "\n"
