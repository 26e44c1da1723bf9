"""Find the numerically unstable operators of a PyTorch run, without a reference run."""

from . import testing
from ._apply import apply
from ._check import check
from ._engine import __version__
from ._front import FreebenchWarning
from ._layers import register_layer
from ._monitor import GradientMonitor
from ._plan import Plan, PlannedModule
from ._rescue import rescue
from ._rescue_result import Rescue
from ._results import Coverage, Finding
from ._run import Run, watch
from ._similarities import Similarities, compare_gradients

__all__ = [
    "Coverage",
    "Finding",
    "FreebenchWarning",
    "GradientMonitor",
    "Plan",
    "PlannedModule",
    "Rescue",
    "Run",
    "Similarities",
    "__version__",
    "apply",
    "check",
    "compare_gradients",
    "register_layer",
    "rescue",
    "testing",
    "watch",
]
