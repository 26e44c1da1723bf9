"""Runs a module on wide copies of its weights and arguments, and passes on what it writes into them."""

from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from freebench._core import _torch
from freebench._core.nests import (
    floating_tensors,
    is_floating,
    items_in,
    leaves_of,
    map_items,
    map_tensors,
    named_leaves,
)

from .plan import PlannedModule
from .stand_ins import StandIn

_FLOATING = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
CASTS = {torch.Tensor.half: torch.float16, torch.Tensor.bfloat16: torch.bfloat16, torch.Tensor.float: torch.float32}
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__")
_DATA = (torch.Tensor.data.__get__, torch.Tensor.data.__set__)  # type: ignore[attr-defined]


def is_narrower(dtype: object, wide: torch.dtype) -> bool:
    """Float16 counts as narrower than bfloat16, for its range."""
    return isinstance(dtype, torch.dtype) and dtype in _FLOATING[: _FLOATING.index(wide)]


def _is_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


def _cast_all(values: Any, dtype: torch.dtype) -> Any:
    return map_items(lambda each: each.to(dtype) if is_floating(each) else each, values, torch.Tensor)


class WideCalls(TorchFunctionMode):
    """Turns the casts that a module spells out, such as x.half(), into casts to the wide dtype. And it mends the calls
    in which a narrow tensor that has no copy, as in a cache object, meets a wide one."""

    def __init__(self, wide: torch.dtype) -> None:
        super().__init__()
        self.wide = wide
        self.has_used_data = False
        """Writes through `.data` leave no trace in a tensor's version."""
        self._written: list[torch.Tensor] = []
        """Under torch.compile, which cannot compare versions."""

    def has_written(self, tensor: torch.Tensor) -> bool:
        return any(each is tensor for each in self._written)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in CASTS and is_narrower(CASTS[func], self.wide):
            return args[0].to(self.wide, **kwargs)
        if func is not torch.Tensor.view:  # which reinterprets bits
            args = [self.wide if is_narrower(each, self.wide) else each for each in args]
            kwargs = {key: self.wide if is_narrower(each, self.wide) else each for key, each in kwargs.items()}
        if not torch.compiler.is_compiling() and func in _DATA:
            self.has_used_data = True
            return func(*args, **kwargs)
        if torch.compiler.is_compiling():
            is_in_place = _is_in_place(func) or kwargs.get("inplace")
            for target in items_in([args[0] if args and is_in_place else None, kwargs.get("out")]):
                if isinstance(target, torch.Tensor):
                    self._written.append(target if target._base is None else target._base)
        dtypes = [each.dtype for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        if self.wide in dtypes and any(is_narrower(each, self.wide) for each in dtypes):
            args, kwargs = self._in_one_dtype(func, args, kwargs)
        return func(*args, **kwargs)

    def _in_one_dtype(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.__name__
        if _is_in_place(func):
            return _cast_all((args, kwargs), args[0].dtype) if args and is_floating(args[0]) else (args, kwargs)
        if "out" in kwargs or name.endswith("_as"):  # the result is the target, or a view
            return (args, kwargs) if name != "type_as" else _cast_all((args, kwargs), self.wide)
        return _cast_all((args, kwargs), self.wide)


class Copy:
    def __init__(self, own: torch.Tensor, dtype: torch.dtype) -> None:
        self.own = own
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():  # so that it has a version
                self.wide = own.to(dtype)
        else:
            self.wide = own.to(dtype)
        self._version = 0 if torch.compiler.is_compiling() else self.wide._version

    def write_back(self, calls: WideCalls, may_have_moved: bool = False) -> None:
        own, wide = self.own, self.wide
        is_written = calls.has_written(wide) if torch.compiler.is_compiling() else wide._version != self._version
        may_differ = is_written or may_have_moved or calls.has_used_data
        if may_differ and own.shape == wide.shape and torch.promote_types(own.dtype, wide.dtype) != wide.dtype:
            # The copy has lost bits, so a value that was not written must stay the program's own.
            is_in_graph = is_written and wide.requires_grad and not own.is_leaf
            wide = wide if is_in_graph else wide.to(own.dtype).where(wide != own.to(wide.dtype), own)
        if is_written and not (own.requires_grad and own.is_leaf):
            (own if own.shape == wide.shape else own.resize_(wide.shape)).copy_(wide)
        elif may_differ and own.layout == torch.strided:
            if own.shape != wide.shape:
                own.data = wide.detach().to(own.dtype)
            elif 0 not in own.stride():
                own.data.copy_(wide.detach())


class _Arguments:
    """Wide copies of one call's arguments. Lists and dicts stay the caller's own, so that what is put there arrives."""

    def __init__(self, own: Any, wide: torch.dtype, weights: list[torch.Tensor]) -> None:
        self._own, self._wide = own, wide
        self.given = floating_tensors(own, looks_into_objects=False)
        narrow = [each for each in weights if is_narrower(each.dtype, wide)]
        self.dtype = (self.given or narrow)[0].dtype if self.given or narrow else None
        """The program's."""
        self._copies: list[Copy] = []
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._before: dict[str, torch.Tensor] = {}
        if not torch.compiler.is_compiling():
            self._before = {path: each for path, each in named_leaves(own) if is_floating(each)}
            self._copy_shared_storages()
        self.wide = map_tensors(self._widened, own, in_place=True)

    def _copy_shared_storages(self) -> None:
        """So that a write through one argument shows in another. A gradient could not pass such a copy."""
        groups: dict[object, dict[int, torch.Tensor]] = {}
        for each in self.given:
            if type(each) is torch.Tensor and each.layout == torch.strided and not each.is_nested and each.numel():
                with suppress(NotImplementedError):  # under torch.func it has no storage
                    groups.setdefault((each.untyped_storage(), each.dtype), {})[id(each)] = each
        for first, *others in (list(each.values()) for each in groups.values()):
            views = [first, *others]
            if others and is_narrower(first.dtype, self._wide) and not any(each.requires_grad for each in views):
                whole = first.as_strided([first.untyped_storage().nbytes() // first.itemsize], [1], 0)
                self._copies.append(copy := Copy(whole, self._wide))
                self._pairs += [(x, copy.wide.as_strided(x.shape, x.stride(), x.storage_offset())) for x in views]

    def _widened(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_narrower(tensor.dtype, self._wide):
            return tensor
        if not any(own is tensor for own, _ in self._pairs):
            self._copies.append(Copy(tensor, self._wide))
            self._pairs.append((tensor, self._copies[-1].wide))
        return next(wide for own, wide in self._pairs if own is tensor)

    def narrowed(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        known = [own for own, wide in self._pairs if wide is tensor and dtype in (None, own.dtype)]
        is_new = is_floating(tensor) and not any(tensor is each for each in self.given)
        return known[0] if known else tensor.to(dtype or self.dtype) if is_new and (dtype or self.dtype) else tensor

    def write_back(self, calls: WideCalls) -> None:
        """A tensor that takes another's place in a cache gets that one's dtype."""
        for each in self._copies:
            each.write_back(calls)
        if torch.compiler.is_compiling():
            map_tensors(self.narrowed, self._own, in_place=True)
            return
        old = {id(each) for each in self._before.values()}
        dtypes = {id(each): self._before[path].dtype for path, each in named_leaves(self._own) if path in self._before}
        dtypes |= {id(wide): own.dtype for own, wide in self._pairs}

        def restored(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if id(tensor) in old else self.narrowed(tensor, dtypes.get(id(tensor)))

        map_tensors(restored, self._own, looks_into_objects=True, in_place=True)

    def narrow_new_objects(self, output: object) -> None:
        callers = {id(each) for each in leaves_of(self._own, looks_into_objects=False)}
        for each in leaves_of(output, looks_into_objects=False):
            if id(each) not in callers and not isinstance(each, torch.Tensor):
                map_tensors(self.narrowed, each, looks_into_objects=True, in_place=True)


class WideForward(StandIn):
    """The weights keep their dtype: wide copies take their place during a call."""

    def __init__(self, module: torch.nn.Module, planned: PlannedModule) -> None:
        super().__init__(module)
        self.wide: torch.dtype = getattr(torch, planned.dtype)
        self.returns: list[torch.dtype] = [getattr(torch, name) for name in planned.returns]
        self.stays_wide = planned.stays_wide
        self.is_running = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        weights = [each for each in (*self.module.parameters(), *self.module.buffers()) if is_floating(each)]
        arguments, calls = _Arguments((args, kwargs), self.wide, weights), WideCalls(self.wide)
        try:
            if not torch.compiler.is_compiling():
                self.is_running = True
            output = self.run_wide(arguments.wide[0], arguments.wide[1], calls, (arguments.given or weights)[:1])
        finally:
            if not torch.compiler.is_compiling():
                self.is_running = False
            arguments.write_back(calls)

        count = len(floating_tensors(output, looks_into_objects=False))
        dtypes = list(self.returns) if len(self.returns) == count else [arguments.dtype] * count
        if not self.stays_wide:
            output = map_tensors(lambda x: arguments.narrowed(x, dtypes.pop(0)) if is_floating(x) else x, output)
        if not torch.compiler.is_compiling():
            arguments.narrow_new_objects(output)
        return output

    def autocast(self, on_device: list[torch.Tensor]) -> torch.autocast:
        """It is off; but for bfloat16 it goes on to cast the weights that are in float32."""
        device = on_device[0].device.type if on_device else "cpu"
        return torch.autocast(device, torch.bfloat16, self.wide == torch.bfloat16 and torch.is_autocast_enabled(device))

    def repeat(self, within: "WideForward", args: Any, kwargs: Any) -> Any:
        """Calls a module within this one as this one's own call would."""
        return within.run_wide(args, kwargs, WideCalls(self.wide), floating_tensors((args, kwargs), False)[:1])

    def run_wide(self, args: Any, kwargs: Any, calls: WideCalls, on_device: list[torch.Tensor]) -> Any:
        owned: list[tuple[dict[str, Any], str, Copy, bool]] = []
        for each in self.module.modules():
            # Running statistics are written without a trace.
            tables: list[tuple[dict[str, Any], bool]] = [(each._parameters, False), (each._buffers, each.training)]
            for table, may_move in tables:
                for name, tensor in table.items():
                    has_sparse_gradient = getattr(each, "sparse", False) is True  # which no cast can pass
                    if tensor is not None and is_narrower(tensor.dtype, self.wide) and not has_sparse_gradient:
                        owned.append((table, name, Copy(tensor, self.wide), may_move))
        for table, name, copy, _ in owned:
            table[name] = copy.wide
        try:
            with self.autocast(on_device), calls:
                return self.__wrapped__(*args, **kwargs)
        finally:
            for table, name, copy, may_move in owned:
                if table[name] is copy.wide:
                    table[name] = copy.own
                    copy.write_back(calls, may_move)
                elif table[name] is not None:  # the module has replaced its buffer
                    table[name] = table[name].to(copy.own.dtype)


class WideWhenRepeated(WideForward):
    """For a module within a wide one. Checkpointing calls it again in backward, when the outer call is over."""

    def __init__(self, module: torch.nn.Module, planned: PlannedModule, outer: WideForward) -> None:
        super().__init__(module, planned)
        self._outer = outer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._outer.is_running or not _torch.is_in_backward():
            return self.__wrapped__(*args, **kwargs)
        self._outer.is_running = True
        try:
            return self._outer.repeat(self, args, kwargs)
        finally:
            self._outer.is_running = False
