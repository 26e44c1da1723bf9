"""The files of a trace: one for each step and rank. docs/traces.md describes them."""

import gzip
import json
import pathlib
import re
import zlib
from dataclasses import dataclass
from typing import Any

from freebench._engine import native

FORMAT = 1
Entry = dict[str, Any]
_MOST_BYTES = 1 << 28


def write_step(folder: pathlib.Path, step: Entry) -> None:
    (folder / "trace").mkdir(parents=True, exist_ok=True)
    text = json.dumps({"format": FORMAT, **step}, separators=(",", ":"))
    native.write_own(folder / "trace" / f"step{step['step']}.json.gz", gzip.compress(text.encode(), 1, mtime=0))


def joined(fingerprints: list[Entry]) -> Entry:
    """That of all their values."""
    least = sorted({each for one in fingerprints for each in one["least"]})[: native.FINGERPRINT_SIZE]
    return {"least": least} | {key: sum(each[key] for each in fingerprints) for key in ("sum", "squares")}


@dataclass
class Trace:
    name: str
    files: dict[int, list[pathlib.Path]]
    """For each step, those of its ranks."""
    is_complete: bool

    @staticmethod
    def open(folder: pathlib.Path) -> "Trace":
        if not folder.is_dir():
            raise ValueError(f"{folder}: there is no such folder; name the `out` of a run with --trace")
        ranks = sorted(folder.glob("rank[0-9]*/trace"), key=lambda each: (len(str(each)), each))
        children = sorted(folder.glob("process[0-9]*/trace")) or sorted(folder.glob("process[0-9]*/rank*/trace"))
        found = ranks or [each for each in (folder / "trace", folder / "main/trace") if each.is_dir()][:1] or children
        files: dict[int, list[pathlib.Path]] = {}
        for each in (file for one in found for file in one.iterdir()):
            if number := re.fullmatch(r"step(\d+)\.json\.gz", each.name):
                files.setdefault(int(number[1]), []).append(native.find_own(each))
        if not files and not any(folder.glob("**/report*.json")):
            raise ValueError(
                f"{folder}: it holds no run of freebench's; make one with `freebench run --trace --out {folder}`"
            )
        return Trace(str(folder), files, all(_has_ended(each.parent) for each in found))

    def ranks_of(self, step: int) -> list[Entry]:
        return [_read(each) for each in self.files[step]]


def _has_ended(folder: pathlib.Path) -> bool:
    try:
        return bool(json.loads(native.find_own(folder / "report.json").read_bytes())["complete"])
    except (OSError, ValueError, KeyError):
        return False


def _read(file: pathlib.Path) -> Entry:
    try:
        with gzip.open(file) as stream:
            if len(text := stream.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise ValueError(f"it holds more than {_MOST_BYTES >> 20} MiB")
        step: Entry = json.loads(text)
        version = step["format"]
    except (ValueError, KeyError, TypeError, RecursionError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{file}: it is no step of a trace ({error}); make the trace again") from None
    if version != FORMAT:
        raise ValueError(f"{file}: its format is {version!r}, and this freebench reads {FORMAT}; upgrade freebench")
    return step
