"""For the few events for which torch has no hook."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Within, calls of the function go to `around(original, ...)`. Whatever others patch meanwhile stays."""
    original, is_active, was_own = getattr(owner, name), True, name in vars(owner)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        is_active = False
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original) if was_own else delattr(owner, name)
