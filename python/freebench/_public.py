"""What `freebench` offers."""

from . import testing
from ._advise.advise import advise
from ._advise.result import Advice
from ._agreement.agreement import Agreement, isolated, same
from ._agreement.causal import invariances
from ._engine import __version__
from ._gradients.monitor import GradientMonitor
from ._gradients.similarities import Similarities, compare_gradients
from ._report.results import Accuracy, Coverage, Finding
from ._rescue.casts import apply
from ._rescue.plan import Plan, PlannedModule
from ._rescue.rescue import rescue
from ._rescue.result import Rescue
from ._watch.check import check
from ._watch.host import FreebenchWarning
from ._watch.layers import register_layer
from ._watch.references import register_reference
from ._watch.run import Run, watch

__all__ = [
    "Accuracy",
    "Advice",
    "Agreement",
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
    "advise",
    "apply",
    "check",
    "compare_gradients",
    "invariances",
    "isolated",
    "register_layer",
    "register_reference",
    "rescue",
    "same",
    "testing",
    "watch",
]
