"""Find the numerically unstable operators of a PyTorch run, without a reference run."""

from ._engine import __version__
from ._layers import register_layer
from ._results import Coverage, Finding
from ._run import FreebenchWarning, Run, watch

__all__ = ["Coverage", "Finding", "FreebenchWarning", "Run", "__version__", "register_layer", "watch"]
