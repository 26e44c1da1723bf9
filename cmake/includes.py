"""Checks that each folder includes only what it may, and that each header compiles by itself.

Usage: includes.py BUILD_FOLDER JOBS. A folder is built as one unit, which would hide a missing include.
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tidy import ROOT, flags_of

# Beside itself, common/ and include/. docs/development.md has the same table.
BELOW_GRAD = {"intercept", "compare", "rules", "report", "config", "perturb"}
MAY_USE = {
    "include": set(),
    "common": set(),
    "intercept": set(),
    "compare": set(),
    "rules": set(),
    "report": {"rules"},
    "config": set(),
    "perturb": {"intercept", "compare"},
    "grad": BELOW_GRAD,
    "handlers": BELOW_GRAD | {"grad"},
    "session": BELOW_GRAD | {"grad", "handlers"},
    "python": {"config", "rules", "intercept", "compare", "perturb", "grad", "session"},
}


COMPILER = "clang++-22"  # it reads only what it needs of a precompiled header
SLOW = ("ATen/core/ivalue.h", "ATen/core/Tensor.h")


def forbidden_includes(file: Path, folder: str) -> list[str]:
    allowed = MAY_USE[folder] | {folder} | ({"common"} if folder != "include" else set())
    used = re.findall(r'#include "(\w+)/', file.read_text())
    return [f"{file}: {folder}/ may not use {other}/" for other in used if other not in allowed]


def run_compiler(header: Path | str, *flags: str) -> subprocess.CompletedProcess[str]:
    command = [COMPILER, "-w", "-x", "c++", *flags, "-"]
    return subprocess.run(command, input=f'#include "{header}"', capture_output=True, text=True, check=False)


def precompiled(build: Path, flags: tuple[str, ...], header: str) -> Path:
    file = build / f"precompiled_{Path(header).name}"
    file.write_text(f"#include <{header}>\n")
    command = [COMPILER, "-w", "-x", "c++-header", "-fpch-instantiate-templates", *flags]
    subprocess.run([*command, file, "-o", file.with_suffix(".pch")], check=True)
    return file.with_suffix(".pch")


def compile_errors(header: Path, flags: tuple[str, ...], ready: dict[str, Path]) -> str:
    """One of torch's headers is read precompiled only if this one includes it anyway."""
    included = run_compiler(header, "-M", *flags).stdout
    first = next((["-include-pch", str(file)] for name, file in ready.items() if name in included), [])
    return run_compiler(header, "-fsyntax-only", *flags, *first).stderr


def main(build: Path, jobs: int) -> int:
    entries = json.loads((build / "compile_commands.json").read_text())

    def flags_for(header: Path) -> tuple[str, ...]:
        target = {"kernels": "kernels_baseline", "binding": "_native", "rules": "_rules.", "common": "_rules."}
        name = target.get(header.parent.name, "_engine.")
        return flags_of(next(each["command"] for each in entries if name in each["command"].partition(" -o ")[2]))

    files = [
        (file, folder) for folder in MAY_USE for file in (ROOT / folder).rglob("*") if file.suffix in (".h", ".cpp")
    ]
    problems = [problem for file, folder in files for problem in forbidden_includes(file, folder)]
    headers = [file for file, _ in files if file.suffix == ".h"]
    with ThreadPoolExecutor(jobs) as pool:
        of_engine = flags_for(ROOT / "session/any.h")
        ready = dict(zip(SLOW, pool.map(lambda name: precompiled(build, of_engine, name), SLOW), strict=True))
        problems += filter(None, pool.map(lambda each: compile_errors(each, flags_for(each), ready), headers))
    print(*problems, sep="\n", end="")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), int(sys.argv[2])))
