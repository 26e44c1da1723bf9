"""Find the numerically unstable operators of a PyTorch run, without a reference run.

PYTEST_DONT_REWRITE: pytest would otherwise rewrite the package of a plugin.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._public import *  # noqa: F403
else:
    # torch and the engine load at the first use, since `--help` and an idle pytest plugin must not wait for them.

    def __getattr__(name: str) -> object:
        is_private = name.startswith("_") and name not in ("__all__", "__version__")
        if not is_private and name in ["__all__", *(public := importlib.import_module("._public", __name__)).__all__]:
            globals()[name] = getattr(public, name)
            return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
