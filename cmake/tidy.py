"""Runs clang-tidy on every C++ file. Usage: tidy.py BUILD_FOLDER JOBS

Parsing torch's headers takes most of the time, so the files of each folder are read as one.
"""

import json
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def flags_of(command: str) -> tuple[str, ...]:
    """What decides the meaning of the source; GCC's warnings and precompiled headers mean nothing to clang."""
    words = shlex.split(command.replace("-isystem ", "-isystem"))
    return tuple(word for word in words if re.match(r"-(I|isystem|D|std=|m)", word))


def sources_of(file: Path, build: Path) -> list[Path]:
    """The project's files that one compilation reads. Those that CMake wrote stand for the files that they unite."""
    if build not in file.parents:
        return [file]
    return [Path(name) for name in re.findall(r'#include "(.*\.cpp)"', file.read_text())]


def main(build: Path, jobs: int) -> int:
    groups: dict[tuple[str, tuple[str, ...]], list[Path]] = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        for file in sources_of(Path(entry["file"]), build):
            groups[file.relative_to(ROOT).parts[0], flags_of(entry["command"])].append(file)
    groups["examples", next(flags for folder, flags in groups if folder == "bench")] = [*ROOT.glob("examples/*/*.cpp")]

    def tidy(number: int, flags: tuple[str, ...], files: list[Path]) -> int:
        unit = build / f"tidy{number}.cpp"
        unit.write_text("".join(f'#include "{file}"  // NOLINT\n' for file in files))
        command = ["clang-tidy-22", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", str(unit), "--", *flags]
        return subprocess.run(command, check=False).returncode

    with ThreadPoolExecutor(jobs) as pool:
        runs = [pool.submit(tidy, number, flags, files) for number, ((_, flags), files) in enumerate(groups.items())]
    return max(abs(run.result()) for run in runs)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), int(sys.argv[2])))
