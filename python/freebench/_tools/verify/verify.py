"""Goes through the calls of a record or of a dump."""

import contextlib
import dataclasses
import fnmatch
import os
import pathlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import safetensors.torch
import torch
from tqdm import tqdm

from freebench._core import dumps
from freebench._core.report.results import shown_path
from freebench._core.scratch import clear_abandoned
from freebench._engine import native

from .inputs import Inputs
from .journal import Journal, Verdict, journal_in
from .operators import Skip, function_of
from .tables import Verification
from .verdicts import Row, first_line, verdict


@dataclasses.dataclass(frozen=True)
class Settings:
    device: torch.device
    out: pathlib.Path
    only: Sequence[str] = ()
    without: Sequence[str] = ()
    saves_inputs: bool = False

    def selects(self, api: str) -> bool:
        def fits(patterns: Sequence[str]) -> bool:
            return any(fnmatch.fnmatchcase(name, each) for each in patterns for name in (api, api.partition(".")[2]))

        return (not self.only or fits(self.only)) and not fits(self.without)


@contextlib.contextmanager
def _plain_arithmetic() -> Iterator[None]:
    """TF32 would fail every float32 product, and a script may have left any of these set."""
    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    with contextlib.ExitStack() as stack:
        for each in switches:
            stack.callback(setattr, each, "fp32_precision", each.fp32_precision)
            each.fp32_precision = "ieee"
        stack.enter_context(torch.enable_grad())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def _verify_call(
    dump: dumps.Dump, name: str, indices: dict[str, int], settings: Settings, is_trusted: bool
) -> tuple[str, bool, list[Row]]:
    """Its line, whether its inputs were drawn, and its rows."""
    where = ""
    try:
        entry = dump.entry(indices[f"{name}.forward"])
        where = f"{shown_path(str(entry['file']))}:{entry.get('line')}" if entry.get("file") else ""
        function, backward = function_of(name, entry, is_trusted), indices.get(f"{name}.backward")
        inputs = Inputs(dump, name, entry, None if backward is None else dump.entry(backward))
        rows = verdict(function, inputs, settings.device)
    except Skip as reason:
        return where, False, [Row("forward", "SKIP", str(reason))]
    except Exception as error:
        return where, False, [Row("forward", "SKIP", f"its entry cannot be used ({first_line(error)})")]
    if settings.saves_inputs and any(each.status == "error" for each in rows):
        tensors = {f"input.{index}": each.values for index, each in enumerate(inputs.operands)}
        tensors |= {f"cotangent.{index}": each for index, each in enumerate(inputs.cotangents) if each is not None}
        file = settings.out / "error_data" / f"{name.replace(os.sep, '_')[:200]}.safetensors"
        native.write_own(
            file, safetensors.torch.save({key: each.contiguous().clone() for key, each in tensors.items()})
        )
    return where, inputs.are_drawn, rows


def _verify_dump(dump: dumps.Dump, prefix: str, journal: Journal, settings: Settings, is_trusted: bool) -> None:
    if dump.head.get("framework") == "mindspore":
        raise ValueError(f"'{dump.file}' is MindSpore's, and verify runs PyTorch's calls; use `freebench compare`")
    if dump.head.get("task") == "structure":
        raise ValueError(f"'{dump.file}' has only shapes; dump with the task statistics or tensor")
    indices = {name: index for index, name in enumerate(dump.names)}
    names = [each.removesuffix(".forward") for each in indices if each.endswith(".forward")]
    apis = {name: name.rpartition(".")[0] for name in names if settings.selects(name.rpartition(".")[0])}
    left = [name for name in apis if prefix + name not in journal.done]
    for name in tqdm(
        left, prefix or None, len(apis), initial=len(apis) - len(left), unit="call", disable=None, leave=False
    ):
        call = prefix + name
        if journal.deaths[call] >= 2:
            journal.add(
                Verdict(call, apis[name], "", False, [Row("forward", "error", "the process died in it, twice")])
            )
            continue
        with journal.running(call):
            journal.add(Verdict(call, apis[name], *_verify_call(dump, name, indices, settings, is_trusted)))


def _dumps_in(path: pathlib.Path) -> dict[Any, pathlib.Path]:
    return {place: file for place, file in sorted(dumps.find(path).items()) if file.name == "dump.json"}


def verify_dumps(path: pathlib.Path, journal: Journal, settings: Settings, is_trusted: bool) -> list[str]:
    """Returns what is wrong with the dumps."""
    files, notes = _dumps_in(path), []
    with _plain_arithmetic():
        for (step, rank, _), file in files.items():
            dump = dumps.Dump(file)
            notes += [dump.damage] * bool(dump.damage)
            notes += [f"{file} has modules alone; dump at the level L1 or mix"] * (dump.head.get("level") == "L0")
            _verify_dump(dump, f"step{step}/rank{rank}/" * (len(files) > 1), journal, settings, is_trusted)
    return notes


def verified(source: object, settings: Settings, work: Callable[[Journal], tuple[list[str], bool]]) -> Verification:
    """`work` fills the journal. It returns its warnings, and whether it had all the calls."""
    subject = [source, str(settings.device), torch.__version__, settings.only, settings.without]
    settings.out.mkdir(parents=True, exist_ok=True)
    clear_abandoned(settings.out)
    with contextlib.closing(Journal(journal_in(settings.out), subject)) as journal:
        resumed = [f"resumed after {len(journal.done)} calls"] * bool(journal.done)
        notes, is_whole = work(journal)
        result = Verification(journal, str(settings.device), notes + resumed, settings.out, is_whole)
        journal.complete()
    return result


def verify_record(path: pathlib.Path, settings: Settings) -> Verification:
    if not (files := _dumps_in(path).values()):
        raise ValueError(f"'{path}' holds no dump.json; name a script, a record's `out`, or msprobe's dump_path")

    def work(journal: Journal) -> tuple[list[str], bool]:
        notes = verify_dumps(path, journal, settings, is_trusted=False)
        return notes, not notes

    return verified(
        [(str(each.resolve()), each.stat().st_size, each.stat().st_mtime_ns) for each in files], settings, work
    )
