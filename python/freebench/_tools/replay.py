"""Reads a reproducer, runs its call again, and writes it out as plain PyTorch."""

import json
import pathlib
import re
from dataclasses import dataclass
from typing import Any

import safetensors
import torch

from freebench._capture.run import watch
from freebench._core.nests import is_floating
from freebench._core.options import Path
from freebench._core.report.results import Finding
from freebench._core.reproducer_scripts import literal
from freebench._core.scratch import scratch_folder
from freebench._engine import native

_FORMAT = "1"
_LAYOUTS: dict[str, list[object]] = {
    "Layout": [torch.strided],
    "MemoryFormat": [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d],
}
_SCRIPT = '''\
"""Runs one call on its recorded inputs, and again in float64. It needs torch and safetensors."""

import torch
from safetensors.torch import load_file

data = load_file({file!r})
print("recorded:", {evidence!r})


def run(wide):
    def tensor(key, dtype, shape, strides, device, requires_grad=False):
        values = data[key].clone().view(dtype).to(device, torch.float64 if wide and dtype.is_floating_point else dtype)
        return values.as_strided(shape, strides).detach().requires_grad_(requires_grad)

{body}


for ours, exact in zip(run(wide=False), run(wide=True)):
    error = (ours.double() - exact).norm() / exact.norm()
    print(f"{{ours.dtype}} {{list(ours.shape)}}: relative error {{error:.3g}}, {{(~ours.isfinite()).sum()}} not finite")
'''


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name!r} is no dtype")
    return dtype


def _open(file: Path) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    try:
        with safetensors.safe_open(file, "pt") as content:
            return content.metadata() or {}, {key: content.get_tensor(key) for key in content.keys()}  # noqa: SIM118
    except OSError as error:
        raise ValueError(f"'{file}' cannot be read ({error}); name a file in a run's reproducers folder") from None
    except safetensors.SafetensorError:
        with open(file, "rb") as stream:
            looks_like_one = stream.read(14)[8:] == b'{"0":{'
        problem = "is truncated; copy it again" if looks_like_one else "is not a freebench reproducer"
        raise ValueError(f"'{file}' {problem}") from None


@dataclass(frozen=True)
class Replayed:
    recorded: dict[str, Any]
    """The `api`, `kind`, `file`, `line` and `evidence` of the original finding."""
    findings: list[Finding]

    @property
    def is_still_there(self) -> bool:
        return bool(self.findings)

    def summary(self) -> str:
        was = self.recorded
        lines = [
            f"freebench: the fault is {'still there' if self.findings else 'gone'}",
            f"  recorded: {was['kind']} in {was['api']} at {was['file']}:{was['line']}. {was['evidence']}",
            *(f"  now: {each.kind}. {each.evidence}" for each in self.findings[:1]),
        ]
        return "\n".join(lines) + "\n"


class Reproducer:
    def __init__(self, file: Path, device: str | None = None) -> None:
        self._file = file
        metadata, self._data = _open(file)
        if "freebench_reproducer" not in metadata:
            raise ValueError(f"'{file}' is a safetensors file, but not a freebench reproducer")
        if (version := metadata["freebench_reproducer"]) != _FORMAT:
            raise ValueError(f"'{file}' has format {version}, which needs a newer freebench")
        try:
            self._call, self._finding, self._settings = (
                json.loads(metadata[key]) for key in ("call", "finding", "settings")
            )
            self._name = f"{self._call['op']}.{self._call['overload'] or 'default'}"
            self._recorded_device = self._call["device"]
            if not re.fullmatch(r"\w+\.\w+\.\w+", self._name, re.ASCII):
                raise TypeError(f"{self._name!r} is no operator")
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(f"'{file}' is damaged ({error}); repeat the run") from None
        try:
            self._device = torch.empty(0, device=device or self._recorded_device).device
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"device: {device or self._recorded_device!r} is not here ({error}); try --device cpu"
            ) from None
        try:
            namespace, op, overload = self._name.split(".")
            self._op = getattr(getattr(getattr(torch.ops, namespace), op), overload)
        except AttributeError:
            raise ValueError(
                f"there is no operator {self._name}; name the module that defines it with --import"
            ) from None

    def _place(self, device: str) -> str:
        return str(self._device) if device == self._recorded_device else "cpu"

    def _value(self, record: Any) -> Any:
        if isinstance(record, list):
            return [self._value(item) for item in record]
        if not isinstance(record, dict):
            return record
        if "tensor" in record:
            values = (
                self._data[record["tensor"]].clone().view(_dtype(record["dtype"])).to(self._place(record["device"]))
            )
            return (
                values.as_strided(record["shape"], record["strides"]).detach().requires_grad_(record["requires_grad"])
            )
        if "dtype" in record:
            return _dtype(record["dtype"])
        return float(record["float"]) if "float" in record else torch.device(self._place(record["device"]))

    def _source(self, record: Any) -> str:
        if isinstance(record, list):
            return f"[{', '.join(map(self._source, record))}]"
        value = self._value(record)
        if isinstance(value, torch.Tensor):
            geometry = f"{list(value.shape)}, {list(value.stride())}, {str(value.device)!r}"
            return f"tensor({record['tensor']!r}, {value.dtype}, {geometry}{', True' if value.requires_grad else ''})"
        is_floating_dtype = isinstance(value, torch.dtype) and value.is_floating_point
        return "torch.float64 if wide else " * is_floating_dtype + literal(value)

    def _arguments(self) -> list[tuple[Any, Any]]:
        """Each argument of the schema with its record. Layouts and memory formats were stored as numbers."""
        pairs = []
        for argument, record in zip(self._op._schema.arguments, self._call["arguments"], strict=True):
            kind = re.sub(r"Optional\[(.*)\]", r"\1", str(argument.real_type))
            pairs.append((argument, _LAYOUTS[kind][record] if kind in _LAYOUTS and record is not None else record))
        return pairs

    def _run(self) -> list[Finding]:
        values = [(argument, self._value(record)) for argument, record in self._arguments()]
        cotangents = self._value(self._call["cotangents"])
        lowered = self._call["autocast"] and _dtype(self._call["autocast"])
        positional, keywords = [], {}
        for argument, value in values:
            if isinstance(value, torch.Tensor) and value.requires_grad and argument.is_write:
                value = value.clone()  # a leaf may not be written
            if argument.kwarg_only:
                keywords[argument.name] = value
            else:
                positional.append(value)
        accelerators = [] if self._device.type == "cpu" else [self._device]
        with torch.random.fork_rng(accelerators, device_type=self._device.type), scratch_folder() as out:
            for generator in self._call["generators"]:
                if generator["device"] == "cpu":
                    torch.set_rng_state(self._data[generator["state"]].clone())
                elif torch.device(generator["device"]).type == self._device.type:
                    torch.get_device_module(self._device).set_rng_state(
                        self._data[generator["state"]].clone(), self._device
                    )
            settings = {key: self._settings.get(key) for key in ("perturb", "criterion", "twin_dtype", "tolerance")}
            if self._finding["kind"] in ("ill_conditioned", "cancellation") and not settings["tolerance"]:
                # Such a call is at its floor, and a tolerance below the default shows errors there too.
                like = next(each for each in [*positional, *keywords.values()] if is_floating(each))
                settings["tolerance"] = native.verification_limits(like, 0)[0]
            with watch(out=out, quiet=True, stage="backward" if cotangents else "forward", **settings) as run:
                with torch.autocast(self._device.type, lowered, enabled=bool(lowered)):
                    kept = self._op(*positional, **keywords)
                results = list(kept) if isinstance(kept, tuple | list) else [kept]
                if pairs := [pair for pair in zip(results, cotangents, strict=False) if pair[1] is not None]:
                    torch.autograd.backward([result for result, _ in pairs], [cotangent for _, cotangent in pairs])
        if run.coverage.checked == 0:
            raise RuntimeError(f"it could not be checked: {', '.join([*run.coverage.failed, *run.coverage.skipped])}")
        return run.findings

    def replay(self) -> Replayed:
        try:
            return Replayed(self._finding, self._run())
        except (KeyError, TypeError, IndexError, RuntimeError) as error:
            raise ValueError(f"'{self._file}': cannot replay {self._name} on {self._device} ({error})") from None

    def script(self) -> str:
        body = []
        if any(generator["device"] == "cpu" for generator in self._call["generators"]):
            body.append(f"torch.set_rng_state(data[{self._call['generators'][0]['state']!r}])")
        arguments = self._arguments()
        body += [f"{argument.name}_ = {self._source(record)}" for argument, record in arguments]
        passed = ", ".join(f"{each.name}={each.name}_" if each.kwarg_only else f"{each.name}_" for each, _ in arguments)
        call = f"results = torch.ops.{self._name}({passed})"
        if lowered := self._call["autocast"]:
            body += [f"with torch.autocast({self._device.type!r}, {_dtype(lowered)}, enabled=not wide):", f"    {call}"]
        else:
            body.append(call)
        body.append("results = results if isinstance(results, (tuple, list)) else [results]")
        if self._call["cotangents"]:
            leaves = [
                f"{each.name}_"
                for each, record in arguments
                if isinstance(record, dict) and record.get("requires_grad")
            ]
            body += [
                f"cotangents = {self._source(self._call['cotangents'])}",
                "pairs = [pair for pair in zip(results, cotangents) if pair[1] is not None]",
                "outputs, cotangents = zip(*pairs)",
                f"results = torch.autograd.grad(outputs, [{', '.join(leaves)}], cotangents, allow_unused=True)",
            ]
        body.append("return [each.detach() for each in results if each is not None and each.is_floating_point()]")
        return _SCRIPT.format(
            evidence=str(self._finding["evidence"]),
            file=str(pathlib.Path(self._file)),
            body="\n".join(f"    {line}" for line in body),
        )
