"""What `freebench` offers."""

from . import testing
from ._capture.fuzzing.margins import Margin
from ._capture.fuzzing.result import FuzzFinding, Fuzzing
from ._capture.layers import register_layer
from ._capture.monitor import GradientMonitor
from ._capture.references import register_reference
from ._capture.run import Run, watch
from ._capture.tracing.tracer import keep
from ._core.messages import FreebenchWarning
from ._core.plans.casts import apply
from ._core.plans.plan import Plan, PlannedModule, PlannedUpdate
from ._core.report.results import Accuracy, Coverage, Finding, Harm, MemoryUse
from ._engine import __version__
from ._tools.advise.advise import advise
from ._tools.advise.result import Advice
from ._tools.agreement.agreement import Agreement, isolated, same
from ._tools.agreement.causal import invariances
from ._tools.agreement.tokens import TokenGap
from ._tools.check import check
from ._tools.fuzz import fuzz
from ._tools.rescue.rescue import rescue
from ._tools.rescue.result import Rescue
from ._tools.similarities import Similarities, compare_gradients

__all__ = [
    "Accuracy",
    "Advice",
    "Agreement",
    "Coverage",
    "Finding",
    "FreebenchWarning",
    "FuzzFinding",
    "Fuzzing",
    "GradientMonitor",
    "Harm",
    "Margin",
    "MemoryUse",
    "Plan",
    "PlannedModule",
    "PlannedUpdate",
    "Rescue",
    "Run",
    "Similarities",
    "TokenGap",
    "__version__",
    "advise",
    "apply",
    "check",
    "compare_gradients",
    "fuzz",
    "invariances",
    "isolated",
    "keep",
    "register_layer",
    "register_reference",
    "rescue",
    "same",
    "testing",
    "watch",
]
