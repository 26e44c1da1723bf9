"""The one way in which a module's forward is replaced."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch


class StandIn:
    """A subclass has `__call__`. It can be copied and pickled with its module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.__wrapped__ = module.forward  # inspect.signature follows this
        self._had_own = "forward" in vars(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self) -> Callable[[], None]:
        """Returns what removes it."""
        self.module.forward = self
        return self._remove

    def _remove(self) -> None:
        outer = self.module.forward
        while isinstance(outer, StandIn) and outer.__wrapped__ is not self:
            outer = outer.__wrapped__
        if isinstance(outer, StandIn):  # a later plan's, which stays
            outer.__wrapped__, outer._had_own = self.__wrapped__, self._had_own
        elif self._had_own:
            self.module.forward = self.__wrapped__
        else:
            del self.module.forward

    @classmethod
    def of(cls, module: torch.nn.Module) -> Any:
        """The one of this class that the module has, under any others; or None."""
        forward = module.forward
        while isinstance(forward, StandIn) and type(forward) is not cls:
            forward = forward.__wrapped__
        return forward if type(forward) is cls else None


@contextmanager
def with_weights(module: torch.nn.Module, weights: Mapping[str, torch.Tensor | None]) -> Iterator[None]:
    table: dict[str, Any] = module._parameters
    before = {name: table[name] for name in weights}
    table.update(weights)
    try:
        yield
    finally:
        table.update(before)
