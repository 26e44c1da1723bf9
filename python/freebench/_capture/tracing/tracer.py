"""Takes the sketches of a step's gradients, updates, modules and kept tensors."""

import inspect
import math
import pathlib
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from freebench._capture.module_hooks import no_warning_of_global_hooks
from freebench._capture.steps import is_within_another_optimizer, not_compiled
from freebench._core import _torch, failures
from freebench._core.failures import counting_failure
from freebench._core.markers import stack_markers, users_lines
from freebench._core.models import named_modules
from freebench._core.nests import items_in
from freebench._core.ranks import current_rank
from freebench._core.traces import Entry, joined, write_step
from freebench._engine import native

from .crossing import Collective, Crossings, Received
from .shards import Shard, local_of, shard_of

Values = NDArray[numpy.float64]
_PROJECTIONS = ("by_key", "by_rows", "by_columns")
_LOG_PROBABILITIES = re.compile(r"log_?p", re.IGNORECASE)
_MOST_TOKENS = 1 << 20
_WHAT = "tensors of a trace"
_tracers: list["Tracer"] = []


def keep(name: str, tensor: torch.Tensor) -> None:
    """Under a trace, keep a result for `freebench same` to compare, beside the gradients. Without one, do nothing.

    Several calls in one step are joined in their order. A name with "logp" or "log_prob" in it stands for the
    log-probabilities of tokens, which are stored one by one.
    """
    if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
        given = f"{type(name).__name__} and {type(tensor).__name__}"
        raise ValueError(f"keep: expected a name and a tensor, as in keep('logprobs', chosen), got {given}")
    if _tracers:
        not_compiled(_tracers[-1].keep)(name, tensor)


def _sketches(real: Values, wide: Values, keys: NDArray[Any] | None, whole: list[int], offsets: list[int]) -> Entry:
    """That of the twin, and that of the real values' error."""
    with numpy.errstate(all="ignore"):
        error = native.sketch(real - wide, keys, whole, offsets)
    short = {name: [float(f"{each:.4g}") for each in error[name]] for name in _PROJECTIONS}
    bits = native.sketch(real, keys, whole, offsets)["bits"]
    return native.sketch(wide, keys, whole, offsets) | {"bits": bits, "error": short | {"squares": error["squares"]}}


def _add_fingerprint(entry: Entry, key: str, values: Values | None, row_length: int = 1) -> None:
    if values is not None:
        least, total, squares = native.fingerprint(values, row_length)
        _merge(entry, key, {"least": least, "sum": total, "squares": squares})


def _merge(entry: Entry, key: str, fingerprint: Entry) -> None:
    entry[key] = joined([entry[key], fingerprint]) if key in entry else fingerprint


def _first_tensor(*nests: object) -> torch.Tensor | None:
    return next((each for each in items_in(nests) if isinstance(each, torch.Tensor) and each.numel()), None)


class _Update(NamedTuple):
    weight: torch.Tensor
    before: NDArray[Any]
    entry: Entry


class _Step:
    def __init__(self) -> None:
        self.parameters: dict[int, Entry] = {}
        self.updates: dict[int, _Update] = {}
        self.errors: dict[int, tuple[float, float]] = {}
        self.modules: dict[str, Entry] = {}
        self.kept: dict[str, list[tuple[Values, Values]]] = {}
        self.kept_at: dict[str, tuple[str, int]] = {}
        self.roots: dict[int, torch.nn.Module] = {}
        self.names: dict[int, str] = {}
        self.data: Entry = {"row_lengths": []}
        self.unseen = failures.unseen.copy()


class Tracer:
    def __init__(self, session: native.Session, models: dict[str, torch.nn.Module]) -> None:
        self._session, self._step, self._crossings = session, _Step(), Crossings()
        self._paths = weakref.WeakKeyDictionary({each: path for path, each in named_modules(models.items()).items()})
        self._thread = threading.local()
        self._job = 0, 1

    def hooks(self) -> ExitStack:
        hooks = ExitStack()
        _tracers.append(self)
        hooks.callback(_tracers.remove, self)
        hooks.enter_context(no_warning_of_global_hooks())
        hooks.enter_context(register_module_forward_pre_hook(self._before_module))
        hooks.enter_context(register_module_forward_hook(self._after_module, always_call=True))
        hooks.enter_context(register_optimizer_step_pre_hook(not_compiled(self._before_update)))
        return hooks

    def close(self) -> None:
        """After the session has finished, which holds this."""
        del self._session
        self._crossings.close()

    def cross(self, **call: Any) -> Callable[[], Received]:
        return self._crossings.begin(Collective(**call))

    def keep(self, name: str, tensor: torch.Tensor) -> None:
        with counting_failure(_WHAT):
            if self._session.is_checking():
                real, wide = self._both(local_of(tensor))
                self._step.kept.setdefault(name, []).append((real.ravel(), wide.ravel()))
                self._step.kept_at.setdefault(name, [*users_lines(), ("", 0)][0])

    def _values(self, tensor: torch.Tensor | None, is_twin: bool = True) -> Values | None:
        return None if tensor is None else native.values_of(self._session, local_of(tensor), is_twin)

    def _both(self, tensor: torch.Tensor) -> tuple[Values, Values]:
        wide, real = self._values(tensor), self._values(tensor, is_twin=False)
        if real is None or wide is None:
            raise TypeError(f"the values of a {type(tensor).__name__} with the layout {tensor.layout} cannot be read")
        return real, wide

    def _is_forward(self) -> bool:
        if torch.compiler.is_compiling() or not self._session.is_checking() or _torch.is_in_backward():
            return False
        return native.opaque_mode() != native.Mode.NOTHING  # as it is in a compiler's or a pipeline's trial

    def _before_module(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        if not self._is_forward():
            return
        keywords, open_calls = sys._getframe(1).f_locals.get("kwargs", {}), vars(self._thread).setdefault("calls", [])
        entry: Entry = {}
        open_calls.append((module, entry))
        with counting_failure(_WHAT):
            if module not in self._paths:  # one that is nobody's child goes by its caller and its class
                prefix = (
                    f"{self._paths[open_calls[-2][0]]}.{type(module).__name__}".lstrip(".") if open_calls[1:] else ""
                )
                for path, each in module.named_modules(prefix=prefix):
                    self._paths.setdefault(each, path)
            given = _first_tensor(keywords.get("input_ids"), arguments, keywords)
            if not open_calls[1:]:
                self._begin_pass(module, given)
            if given is not None and given.is_floating_point():
                _add_fingerprint(entry, "input", self._values(given))

    def _begin_pass(self, root: torch.nn.Module, given: torch.Tensor | None) -> None:
        step = self._step
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._job = torch.distributed.get_rank(), torch.distributed.get_world_size()
        if id(root) not in step.roots:
            step.roots[id(root)] = root
            for name, weight in root.named_parameters(self._paths[root]):
                step.names.setdefault(id(weight), name)
            self._take_as_exact([*root.parameters(), *root.buffers()])
        if id(root) == next(iter(step.roots)) and given is not None and not given.requires_grad:
            values, length = self._values(given), (given.shape or [1])[-1]
            _add_fingerprint(step.data, "values", values)
            _add_fingerprint(step.data, "rows", values, length)
            step.data["row_lengths"] = sorted({*step.data["row_lengths"], length})

    @staticmethod
    def _take_as_exact(tensors: Iterable[torch.Tensor]) -> None:
        """How a program came by its weights is no part of its step."""
        native.forget_values([local_of(getattr(each, "ds_tensor", each)) for each in tensors])

    def _after_module(self, module: torch.nn.Module, _arguments: object, outputs: object) -> None:
        open_calls = vars(self._thread).setdefault("calls", []) if not torch.compiler.is_compiling() else []
        if not open_calls or open_calls[-1][0] is not module:
            return
        given = open_calls.pop()[1].get("input")
        with counting_failure(_WHAT):
            tensors = [
                each for each in items_in(outputs) if isinstance(each, torch.Tensor) and each.is_floating_point()
            ]
            output = _first_tensor([each for each in tensors if each.dim() > 0], tensors)
            if output is not None and module in self._paths:
                entry = self._step.modules.setdefault(self._paths[module], _source_of(module))
                if given:
                    _merge(entry, "input", given)
                _add_fingerprint(entry, "output", self._values(output))
                if not open_calls:
                    _add_fingerprint(entry, "real", self._values(output, is_twin=False))

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        if not self._session.is_checking() or is_within_another_optimizer():
            return
        for weight in (each for group in optimizer.param_groups for each in group["params"]):
            with counting_failure(_WHAT):
                self._take_as_exact([weight])
                if (before := self._add_parameter(weight)) is not None:
                    kept = before if weight.dtype in (torch.float64, torch.complex128) else before.astype(numpy.float32)
                    self._step.updates[id(weight)] = _Update(weight, kept, self._step.parameters[id(weight)])

    @staticmethod
    def _place(shard: Shard) -> tuple[list[int], list[int]]:
        pairs = shard.local.is_complex()
        return [*shard.whole, *[2] * pairs], [*shard.offsets, *[0] * pairs]

    def _add_parameter(self, weight: torch.Tensor) -> Values | None:
        """With its gradient, if it has one. Returns its values."""
        shard, step = shard_of(weight), self._step
        if (values := self._values(shard.local, is_twin=False)) is None or not values.size:
            return None
        whole, offsets = self._place(shard)
        entry: Entry = {
            "name": step.names.get(id(weight), ""),
            "whole": whole,
            "offsets": offsets,
            "sizes": list(values.shape),
        }
        entry["weight"] = native.sketch(values, values, whole, offsets)
        if weight.is_leaf and weight.grad is not None:
            gradient = shard_of(weight.grad)
            real, wide = self._both(gradient.local)
            entry["gradient"] = made = _sketches(real, wide, values, whole, offsets)
            entry["term"] = gradient.term
            error = math.inf if made["not_finite"] or not numpy.isfinite(real).all() else made["error"]["squares"]
            step.errors[id(weight)] = error / gradient.copies, made["squares"] / gradient.copies
        step.parameters[id(weight)] = entry
        return values

    def _kept(self, name: str, parts: list[tuple[Values, Values]], file: str, line: int) -> Entry:
        real, wide = (numpy.concatenate(each) for each in zip(*parts, strict=True))
        entry = {
            "file": file,
            "line": line,
            "count": wide.size,
            "sketch": _sketches(real, wide, None, [wide.size], [0]),
        }
        _add_fingerprint(entry, "values", wide)
        if _LOG_PROBABILITIES.search(name) and wide.size <= _MOST_TOKENS:
            entry["tokens"] = {"real": real.tolist(), "wide": wide.tolist()}
        return entry

    def end_step(self, facts: Entry, folder: pathlib.Path) -> float | None:
        """See TraceHost::end_step."""
        step = self._step
        try:
            has_updates = bool(step.updates)
            for weight in (each for root in step.roots.values() for each in root.parameters()):
                is_updated_elsewhere = has_updates and weight.requires_grad and weight.grad is None  # as under ZeRO
                if id(weight) not in step.parameters and not is_updated_elsewhere:
                    with counting_failure(_WHAT):
                        self._add_parameter(weight)
            for updated, before, entry in step.updates.values():
                with counting_failure(_WHAT):
                    real, wide = self._both(local_of(updated))
                    entry["update"] = _sketches(real - before, wide - before, before, entry["whole"], entry["offsets"])
        finally:
            self._step = _Step()
        if not step.parameters and not step.modules and not step.kept:
            return None
        totals = [math.fsum(each) for each in zip(*step.errors.values(), strict=True)]
        error, size = (self._crossings.sum_over_job(facts["step"], totals) if totals else None) or (0, 0)
        facts["not_followed"] += [each for each in failures.unseen - step.unseen if each != "child processes"]
        facts |= {
            "rank": current_rank() or self._job[0],
            "ranks": self._job[1],
            "data": step.data,
            "modules": step.modules,
        }
        kept = {name: self._kept(name, parts, *step.kept_at[name]) for name, parts in step.kept.items()}
        write_step(folder, facts | {"parameters": list(step.parameters.values()), "kept": kept})
        return math.sqrt(error / size) if size > 0 else None


def _source_of(module: torch.nn.Module) -> Entry:
    """torch's own modules have none."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    is_users = code is not None and stack_markers().is_users(code.co_filename)
    return {"file": code.co_filename, "line": code.co_firstlineno} if code and is_users else {"file": "", "line": 0}
