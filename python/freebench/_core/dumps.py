"""Reads records: freebench's, and msprobe's from PyTorch and MindSpore. Nothing in them is trusted."""

import contextlib
import json
import math
import pathlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jiter
import numpy
import torch

_FORMAT = 1
_FILES = ("dump.json", "debug.json")
_LARGEST_FILE = 2 << 30
_DEEPEST = 64

_STATISTICS = ("Max", "Min", "Mean", "Norm")
_INPUTS = {"input_args": "input", "input": "input", "input_kwargs": "kwargs", "parameters": "parameters"}

Place = tuple[int, int, str]
"""A step, a rank, and the name of a file."""


class BadTensor(Exception):
    """Why one tensor's file cannot be used."""


def find(path: pathlib.Path) -> dict[Place, pathlib.Path]:
    """The files of a record, of one of its steps or ranks, or one file. Empty if it is none of these."""

    def number(folder: pathlib.Path, prefix: str) -> int:
        found = re.fullmatch(rf"{prefix}(\d{{1,18}})", folder.name)
        return int(found[1]) if found else 0

    patterns = [f"{within}{name}" for within in ("step*/rank*/", "rank*/", "") for name in _FILES]
    files = [path] if path.name in _FILES else [file for pattern in patterns for file in path.glob(pattern)]
    located = ((file, file.absolute().parent) for file in files if file.is_file())
    return {(number(folder.parent, "step"), number(folder, "rank"), file.name): file for file, folder in located}


@dataclass(frozen=True)
class Tensor:
    slot: str
    """Such as "input.0"."""
    dtype: str
    shape: tuple[int, ...]
    statistics: tuple[float, ...] | None
    """Max, Min, Mean and Norm; the first two of the finite values, where the record has those."""
    checksum: str | None
    file: str | None

    @property
    def size(self) -> int:
        return min(math.prod(self.shape), 2**62)


@dataclass(frozen=True)
class Call:
    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    constants: tuple[str, ...]
    module: str | None
    """None if the record does not say."""
    where: str
    marks: str


def tensor_of(slot: str, fields: dict[str, Any]) -> Tensor:
    def text(key: str) -> str | None:
        return value if isinstance(value := fields.get(key), str) and value != "-1" else None

    try:
        statistics = tuple(float(fields.get(f"{key}_except_inf_nan", fields[key])) for key in _STATISTICS)
    except (KeyError, TypeError, ValueError, OverflowError):
        statistics = None
    sizes = fields["shape"] if isinstance(fields["shape"], list) else []
    shape = tuple(size if isinstance(size, int) and size >= 0 else 0 for size in sizes[:_DEEPEST])
    dtype = str(fields["dtype"]).rpartition(".")[2].lower()  # torch.bfloat16, or MindSpore's BFloat16
    return Tensor(slot or "value", dtype, shape, statistics, text("md5"), text("data_name"))


def _gather(slot: str, value: object, tensors: list[Tensor], constants: list[str] | None, depth: int = 0) -> None:
    """Without `constants`, a number counts as a tensor of one value."""
    if isinstance(value, dict) and isinstance(value.get("type"), str):
        if "shape" in value and "dtype" in value:
            tensors.append(tensor_of(slot, value))
        elif constants is None and isinstance(number := value.get("value"), int | float):
            tensors.append(tensor_of(slot, {"dtype": value["type"], "shape": []} | dict.fromkeys(_STATISTICS, number)))
        elif constants is not None and value["type"] != "torch.device":
            constants.append(str(value.get("value")))
    elif isinstance(value, dict | list) and depth < _DEEPEST:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _gather(f"{slot}.{key}" if slot else str(key), item, tensors, constants, depth + 1)


def module_path(call: str) -> str | None:
    """ "layers.0" for "Module.layers.0.Linear.forward.3". None for an operator."""
    found = re.fullmatch(r"(?:Module|Cell)\.(?:(.*)\.)?[^.]+\.(?:forward|backward|parameters_grad)(?:\.\w+)*", call)
    return (found[1] or "") if found else None


def _read(file: pathlib.Path) -> tuple[dict[str, Any], bool]:
    """As much of the file's object as there is, and whether that is all of it."""
    if file.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"'{file}' is larger than 2 GiB; record fewer calls in a step, with `modules` or `ops`")
    text = file.read_text("utf-8-sig", errors="replace").encode()
    for is_whole in (True, False):
        with contextlib.suppress(ValueError):
            if isinstance(content := jiter.from_json(text, partial_mode=not is_whole), dict):
                return content, is_whole
    return {}, False


class Dump:
    """One dump.json or debug.json."""

    def __init__(self, file: pathlib.Path) -> None:
        self.file = file
        self._tensor_folder = file.parent.resolve() / "dump_tensor_data"
        self.head, is_whole = _read(file)
        if (version := self.head.get("freebench_record", _FORMAT)) != _FORMAT:
            raise ValueError(f"'{file}' has format {version}, which needs a newer freebench")
        if is_whole and "data" not in self.head:
            raise ValueError(f"'{file}' has no `data`, so it is no record; name the `out` or dump_path of one")
        data = self.head.pop("data", None)
        entries = list(data.items())[: None if is_whole else -1] if isinstance(data, dict) else []
        self.damage = (
            "" if is_whole and isinstance(data, dict) else f"{file} is cut off or damaged after {len(entries)} calls"
        )
        # msprobe 8 reserves their places in forward, where they would seem to differ before their causes do.
        self._entries = sorted(entries, key=lambda each: ".parameters_grad" in each[0])
        self._parents = self._read_parents()

    @property
    def is_ours(self) -> bool:
        return "freebench_record" in self.head

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self._entries]

    def entry(self, index: int) -> Any:
        """As the file has it."""
        return self._entries[index][1]

    def __getitem__(self, index: int) -> Call:
        name, entry = self._entries[index]
        inputs: list[Tensor] = []
        outputs: list[Tensor] = []
        constants: list[str] = []
        is_call = isinstance(entry, dict) and self.file.name != "debug.json" and ".parameters_grad" not in name
        fields = entry if is_call else {}
        for key, slot in _INPUTS.items():
            _gather(slot, fields.get(key), inputs, constants)
        slot, given = ("output", fields.get("output")) if is_call else ("", entry)
        _gather(slot, given, outputs, None)
        module = fields.get("module", module_path(name))
        if module is None and name in self._parents:
            module = module_path(self._parents[name]) or ""
        where = f"{fields['file']}:{fields.get('line')}" if fields.get("file") else ""
        marks = ["recomputed"] * (fields.get("is_recompute") is True) + [str(fields.get("phase", ""))]
        path = None if module is None else str(module)
        return Call(name, inputs, outputs, tuple(constants), path, where, " ".join(marks).strip())

    def __iter__(self) -> Iterator[Call]:
        return (self[index] for index in range(len(self)))

    def load(self, tensor: Tensor) -> torch.Tensor:
        """Mapped, not read. Raises BadTensor."""
        folder = self._tensor_folder
        try:
            file = (folder / (tensor.file or "")).resolve()
            if not file.is_relative_to(folder):
                raise BadTensor(f"refused: {tensor.file!r} leaves the folder of the record")
            if not file.is_file():
                raise BadTensor(f"missing: {file}")
            if file.suffix == ".npy":
                values = torch.from_numpy(numpy.load(file, mmap_mode="c", allow_pickle=False))
            else:  # this loader builds nothing but tensors and plain containers
                values = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        except BadTensor:
            raise
        except Exception as error:
            raise BadTensor(f"unreadable: {tensor.file} is truncated, or holds more than a tensor") from error
        if not isinstance(values, torch.Tensor) or values.layout != torch.strided or values.is_nested:
            raise BadTensor(f"unreadable: {tensor.file} holds no dense tensor")
        if values.shape != tensor.shape:
            raise BadTensor(f"wrong shape: {tensor.file} has {list(values.shape)}, not {list(tensor.shape)}")
        return torch.view_as_real(values.detach().resolve_conj()) if values.is_complex() else values.detach()

    def _read_parents(self) -> dict[str, str]:
        """freebench's entries name their modules themselves."""
        try:
            tree = {} if self.is_ours else json.loads(self.file.with_name("construct.json").read_bytes())
            return {name: parent if isinstance(parent, str) else "" for name, parent in tree.items()}
        except (OSError, ValueError, RecursionError, AttributeError):
            return {}
