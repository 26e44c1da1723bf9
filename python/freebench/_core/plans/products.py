"""The modules that can be lowered: those that multiply their input by one weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, cast

import torch

from freebench._engine import native

from .stand_ins import StandIn, with_weights

Role = Literal["input", "weight", "gradient"]
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
HALVES = ("float16", "bfloat16")
"""A product in these gives its result in them too."""
_ALIASES = {"float8": "float8_e4m3fn", "fp8": "float8_e4m3fn", "fp16": "float16", "bf16": "bfloat16"}


def format_named(to: object) -> str:
    name = str(to).strip().lower().removeprefix("torch.").replace("-", "_")
    name, known = _ALIASES.get(name, name), native.recipes()
    if name not in known:
        raise ValueError(f"to: there is no format {to!r}; {native.suggest(name, known)}")
    return name


def _is_transposed(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # transformers' linear layer for GPT-2


def is_product(module: torch.nn.Module) -> bool:
    weight = module._parameters.get("weight")
    is_plain = weight is not None and type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.is_floating_point()
    return is_plain and (isinstance(module, (torch.nn.Linear, *_CONVOLUTIONS)) or _is_transposed(module))


class ProductForward(StandIn):
    """Stands in for such a module's forward, and hands its tensors to the two methods that a subclass has."""

    def __init__(self, module: torch.nn.Module, to: str) -> None:
        super().__init__(module)
        self.to = to
        self._holds_rounded_weight = False

    def rows(self, tensor: torch.Tensor, role: Role) -> torch.Tensor:
        """With the dimension that the product sums over last."""
        if isinstance(self.module, _CONVOLUTIONS):
            return tensor.flatten(1) if role == "weight" else tensor.movedim(1 - self.module.weight.dim(), -1)
        return tensor.T if role == "weight" and _is_transposed(self.module) else tensor

    def from_rows(self, rows: torch.Tensor, role: Role) -> torch.Tensor:
        if isinstance(self.module, _CONVOLUTIONS):
            weight = self.module.weight
            return rows.reshape(weight.shape) if role == "weight" else rows.movedim(-1, 1 - weight.dim())
        return self.rows(rows, role)

    def operand(self, tensor: torch.Tensor, role: Role) -> torch.Tensor:
        raise NotImplementedError

    def result(self, tensor: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    @contextmanager
    def holding_rounded_weight(self) -> Iterator[None]:
        if self._holds_rounded_weight:
            yield
            return
        with with_weights(self.module, {"weight": self.operand(cast(torch.Tensor, self.module.weight), "weight")}):
            self._holds_rounded_weight = True
            try:
                yield
            finally:
                self._holds_rounded_weight = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.pop(next(iter(kwargs)))
        if native.is_lowered(self.to, "input"):
            given = self.operand(given, "input")
        with self.holding_rounded_weight():
            return self.result(self.__wrapped__(given, *args[1:], **kwargs))


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, tensor: torch.Tensor, rounded: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return rounded(tensor)

    @staticmethod
    def backward(_context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


class LoweredForward(ProductForward):
    """Rounds the operands and the result's gradient, and computes the product in the dtype that it had."""

    def _rounded(self, tensor: torch.Tensor, role: Role) -> torch.Tensor:
        rows = native.quantized(self.rows(tensor.detach(), role), self.to, role)
        return self.from_rows(rows, role).to(tensor.dtype)

    def operand(self, tensor: torch.Tensor, role: Role) -> torch.Tensor:
        rounded: torch.Tensor = _StraightThrough.apply(tensor, lambda each: self._rounded(each, role))
        return rounded

    def result(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.to in HALVES:
            tensor = self.operand(tensor, "input")
        if tensor.requires_grad and native.is_lowered(self.to, "gradient"):
            tensor.register_hook(lambda gradient: self._rounded(gradient, "gradient"))
        return tensor
