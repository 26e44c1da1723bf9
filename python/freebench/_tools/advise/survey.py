"""One step, in which the effect of lowering each module is predicted.

Lowering changes a module's operands a little. What that does to any one number is, to first order, the change times
the number's gradient with respect to the operand, and one backward pass gives those for all modules at once. For the
loss that is the answer. For a vector, such as the output or the gradient, the number is its sum with random signs,
whose square has the vector's squared norm as its mean.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, astuple, dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from freebench._capture.trials.trial import Trial
from freebench._core.models import named_modules
from freebench._core.nests import floating_tensors
from freebench._core.plans.casts import apply
from freebench._core.plans.plan import WHOLE_MODEL, Plan, PlannedModule
from freebench._core.plans.products import HALVES, ProductForward, Role, is_product
from freebench._engine import native

from .language import Predictions
from .result import ModuleAdvice

_OUTPUT_PROBES = 2


class ForwardPass(Trial):
    """Runs a step in float32 up to its first backward pass, with `plan` applied."""

    lets_step_end = False

    def __init__(self, plan: Any = None) -> None:
        super().__init__(casts=astuple(Plan((PlannedModule(WHOLE_MODEL),))))
        self._plan = Plan._of(plan) if plan else Plan()
        self.outputs: list[torch.Tensor] = []
        self.loss: torch.Tensor | None = None

    def begin(self, model: torch.nn.Module) -> None:
        self._stack.enter_context(torch.compiler.set_stance("force_eager"))
        self._stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        self._stack.enter_context(model.register_forward_hook(lambda _module, _given, made: self._keep(made)))
        self._only_infers = not torch.is_grad_enabled()
        self._predictions = self._stack.enter_context(Predictions(model))
        self._prepare(model)
        super().begin(model)

    def _prepare(self, model: torch.nn.Module) -> None:
        self._stack.callback(apply(model, self._plan))

    def _keep(self, output: object) -> None:
        self.outputs = [each for each in floating_tensors(output) if each.numel() > 1] or self.outputs

    def keep_outputs(self, output: object) -> None:
        self._keep(output)
        if self.ran_backward:
            self.loss = next((each for each in floating_tensors(output) if each.numel() == 1), None)
        if self.ran_backward or self._only_infers:
            self.keep_gradients(())

    def before_update(self, _optimizer: torch.optim.Optimizer) -> None:
        self.keep_gradients(())

    def keep_gradients(self, weights: Iterable[torch.Tensor]) -> None:
        self.outputs = self.outputs or ([] if self.loss is None else [self.loss])
        try:
            if not self.outputs:
                raise ValueError("step: it gave no floating tensor; return the model's output or the loss")
            self._conclude()
            self.values.outputs = self._copies(self.outputs)
            if (logits := self._predictions.logits(self.outputs)) is not None:
                self.values.survey["logits"] = self._copies([logits])[0]
                self.values.survey["cross_entropy"] = self._predictions.cross_entropy
        except Exception as error:
            self.stop(error)
        self.stop()

    def _conclude(self) -> None:
        pass


@dataclass
class _Tap:
    """One tensor that lowering would change."""

    product: "_TappedForward"
    role: Role
    tensor: torch.Tensor
    change: torch.Tensor


class _TappedForward(ProductForward):
    def __init__(self, module: torch.nn.Module, to: str, taps: list[_Tap], stop: Callable[..., Any]) -> None:
        super().__init__(module, to)
        self._taps, self._stop = taps, stop
        self.results: list[torch.Tensor] = []
        self.work = 0
        self.overflow = self.underflow = self.loss_change = 0.0
        self.squares = {"output": 0.0, "gradient": 0.0, "kl": 0.0}

    def tap(self, tensor: torch.Tensor, role: Role) -> _Tap:
        change, overflow, underflow = native.lower(self.rows(tensor.detach(), role), self.to, role)
        self.overflow, self.underflow = max(self.overflow, overflow), max(self.underflow, underflow)
        return _Tap(self, role, tensor, change)

    def operand(self, tensor: torch.Tensor, role: Role) -> torch.Tensor:
        if torch.is_inference_mode_enabled():
            self._stop(ValueError("step: advice needs gradients, which inference mode forbids; use torch.no_grad()"))
        torch.set_grad_enabled(True)
        own = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_().view_as(tensor)
        self._taps.append(self.tap(own, role))
        return own

    def result(self, tensor: torch.Tensor) -> torch.Tensor:
        weight = self.rows(self.module._parameters["weight"], "weight")  # type: ignore[arg-type]
        self.work += tensor.numel() * weight.shape[1]
        if self.to in HALVES:
            self._taps.append(self.tap(tensor, "input"))
        self.results.append(tensor)
        return tensor.clone()  # the program may overwrite it


class Survey(ForwardPass):
    def __init__(self, to: str) -> None:
        super().__init__()
        self._to = to
        self._taps: list[_Tap] = []
        self._products: dict[str, _TappedForward] = {}
        self._generator = torch.Generator().manual_seed(0)
        self.modules: list[ModuleAdvice] = []
        """In the order of the model."""
        self.left_out: list[str] = []
        """The matrices among the weights that no such module has used."""
        self.remarks: list[str] = []

    def _prepare(self, model: torch.nn.Module) -> None:
        self._stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # the others have no second derivative
        self._weights = {each: own for each in model.modules() if (own := each._parameters.get("weight")) is not None}
        self._megabytes = sum(each.numel() * each.itemsize for each in model.parameters()) / 1e6
        for path, module in named_modules([("", model)]).items():
            if is_product(module):
                self._products[path or WHOLE_MODEL] = product = _TappedForward(module, self._to, self._taps, self.stop)
                self._stack.callback(product.install())

    def _signs(self, like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return torch.randint(2, shape, generator=self._generator, dtype=torch.int8).to(like).mul_(2).sub_(1)

    def _signed_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """A row's sign times a column's is as good as one for each value, and far cheaper to draw."""
        matrix = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
        return self._signs(matrix, matrix.shape[:1]) @ matrix @ self._signs(matrix, matrix.shape[1:])

    @staticmethod
    def _add(name: str, taps: Sequence[_Tap], adjoints: Sequence[torch.Tensor | None], scale: float) -> None:
        for tap, adjoint in zip(taps, adjoints, strict=True):
            if adjoint is not None:
                total, squares = native.effect_of(tap.change, tap.product.rows(adjoint.detach(), tap.role))
                if name == "loss":
                    tap.product.loss_change += total / scale
                else:
                    tap.product.squares[name] += squares / scale

    def _probe_output(self) -> None:
        if not any(each.requires_grad for each in self.outputs):
            raise ValueError("step: its result does not depend on the model's products; do not detach it")
        judged = [each.masked_fill(native.stands_apart(each.detach()), 0) for each in self.outputs]
        outputs = [each for each in judged if each.requires_grad]
        size = math.hypot(
            *(float(each.detach().norm(dtype=torch.float32 if each.itemsize < 8 else None)) for each in judged)
        )
        if not 0 < size < math.inf:
            raise ValueError("step: its output is zero or not finite before anything is lowered; try freebench run")
        for _ in range(_OUTPUT_PROBES):
            signs = [self._signs(each, each.shape) for each in outputs]
            tensors = [tap.tensor for tap in self._taps]
            adjoints = torch.autograd.grad(outputs, tensors, signs, retain_graph=True, allow_unused=True)
            self._add("output", self._taps, adjoints, _OUTPUT_PROBES * size**2)

    def _probe_kl(self, logits: torch.Tensor) -> None:
        for _ in range(_OUTPUT_PROBES):
            probe = native.kl_probe(logits, self._signs(logits, logits.shape))
            tensors = [tap.tensor for tap in self._taps]
            adjoints = torch.autograd.grad(logits, tensors, probe, retain_graph=True, allow_unused=True)
            self._add("kl", self._taps, adjoints, _OUTPUT_PROBES)

    def _saved_bytes(self, product: _TappedForward) -> float:
        """None are saved by a weight that another module shares, as an embedding does with the last layer."""
        weight = self._weights[product.module]
        if sum(each is weight for each in self._weights.values()) > 1:
            return 0.0
        rows, columns = product.rows(weight, "weight").shape
        return weight.numel() * weight.itemsize - native.stored_bytes(self._to, rows, columns)

    def _probe_gradient(self, loss: torch.Tensor) -> bool:
        """Returns whether the model has a second derivative. The loss's change comes with it."""
        weights = [each for each in self.models[0].parameters() if each.requires_grad]
        results = [(product, each) for product in self._products.values() for each in product.results]
        inputs = [*(tap.tensor for tap in self._taps), *(each for _, each in results), *weights]
        found: Sequence[torch.Tensor | None] = torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True)
        first, last = len(self._taps), len(self._taps) + len(results)
        self._add("loss", self._taps, found[:first], abs(float(loss.detach())) or 1.0)
        taps = list(self._taps)
        for (product, _), gradient in zip(results, found[first:last], strict=True):
            if gradient is not None and gradient.requires_grad and native.is_lowered(self._to, "gradient"):
                taps.append(product.tap(gradient, "gradient"))
        gradients = [each.to_dense() for each in found[last:] if each is not None]
        size = math.hypot(*(float(each.detach().norm()) for each in gradients))
        with contextlib.suppress(RuntimeError):
            total = torch.stack([self._signed_sum(each).double().cpu() for each in gradients]).sum()
            adjoints = torch.autograd.grad(total, [tap.tensor for tap in taps], allow_unused=True)
            self._add("gradient", taps, adjoints, size**2 or 1.0)
            return True
        self.remarks.append(
            "the gradient's errors are unknown: nothing is trained, or an operator has no second derivative"
        )
        return False

    def _conclude(self) -> None:
        used = {path: each for path, each in self._products.items() if each.work}
        if not used:
            raise ValueError(
                "model: the step ran no Linear, Conv1D or convolution with plain weights, so nothing can be lowered"
            )
        with torch.enable_grad():
            self._probe_output()
            if (logits := self._predictions.logits(self.outputs)) is not None:
                self._probe_kl(logits)
            has_gradient = self.loss is not None and self._probe_gradient(self.loss)
        work = sum(each.work for each in used.values())

        def error(value: float, product: _TappedForward) -> float:
            return value if product.overflow <= 1 and not math.isnan(value) else math.inf

        for path, each in used.items():
            self.modules.append(
                ModuleAdvice(
                    module=path,
                    error=error(math.sqrt(each.squares["output"]), each),
                    loss_error=None if self.loss is None else error(abs(each.loss_change), each),
                    gradient_error=error(math.sqrt(each.squares["gradient"]), each) if has_gradient else None,
                    work=each.work / work,
                    overflow=each.overflow,
                    underflow=each.underflow,
                    kl=None if logits is None else error(each.squares["kl"], each),
                    megabytes=self._saved_bytes(each) / 1e6,
                )
            )
        for path, module in named_modules([("", self.models[0])]).items():
            if (path or WHOLE_MODEL) not in used and not isinstance(module, torch.nn.Embedding):
                own = module.named_parameters(path, recurse=False)
                self.left_out += [name for name, weight in own if sum(size > 1 for size in weight.shape) > 1]
        modules = [asdict(each) for each in self.modules]
        self.values.survey = {
            "modules": modules,
            "left_out": self.left_out,
            "remarks": self.remarks,
            "megabytes": self._megabytes,
        }
        self._taps.clear()
        self._products.clear()
