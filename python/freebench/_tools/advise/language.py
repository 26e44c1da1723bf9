"""Finds the logits and the cross-entropy of a language model within a step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class Predictions(TorchFunctionMode):
    """A model is a language model if it gives a score for each row of its largest embedding."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        sizes = [each.num_embeddings for each in model.modules() if isinstance(each, torch.nn.Embedding)]
        self._vocabulary = max(sizes, default=None)
        self._labelled: torch.Tensor | None = None
        self.cross_entropy: float | None = None
        """In nats for each token."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.cross_entropy:
            self._note(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _note(self, logits: torch.Tensor, labels: torch.Tensor, ignore_index: int = -100, **_: object) -> None:
        if logits.dim() > 1 and logits.shape[1] == self._vocabulary and not labels.is_floating_point():
            is_labelled = labels != ignore_index
            if not is_labelled.any():
                return
            self._labelled = logits.movedim(1, -1)[is_labelled]
            self.cross_entropy = float(functional.cross_entropy(self._labelled.detach().float(), labels[is_labelled]))

    def logits(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """Of the tokens that have labels, if the step has any."""
        if self._labelled is not None:
            return self._labelled
        return next((each for each in outputs if each.dim() == 3 and each.shape[-1] == self._vocabulary), None)
