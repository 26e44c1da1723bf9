"""A small healthy model, and faults of which the line is known."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

_WIDTH, _WORDS = 128, 256


class Model(nn.Module):
    """It has the kernels that most training meets: lookups, convolution, fused attention, norms and dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_WORDS, _WIDTH)
        self.mix = nn.Conv1d(_WIDTH, _WIDTH, 3, padding=1)
        self.norm = nn.RMSNorm(_WIDTH)
        self.projection = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Dropout(0.1), nn.GELU(), nn.Linear(_WIDTH, _WORDS))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        x = x + self.mix(x.mT).mT
        query, key, value = self.projection(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        return functional.cross_entropy(self.head(x).flatten(0, 1), tokens.roll(-1).flatten())


class Training:
    def __init__(self, device: torch.device, autocast: torch.dtype | None) -> None:
        torch.manual_seed(0)
        self.model = Model().to(device)
        self._device, self._autocast = device, autocast
        self._tokens = torch.randint(_WORDS, (4, 64)).to(device)
        self._optimizer = torch.optim.AdamW(self.model.parameters())
        self._scaler = torch.amp.GradScaler(device.type, enabled=autocast == torch.float16)

    def step(self) -> None:
        self._optimizer.zero_grad()
        with torch.autocast(self._device.type, self._autocast, enabled=self._autocast is not None):
            loss = self.model(self._tokens)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def bits(self) -> Iterator[bytes]:
        """Of the weights, their gradients and the random streams."""
        weights = list(self.model.parameters())
        streams = [torch.get_rng_state(), torch.rand(8, device=self._device)]
        for tensor in (*weights, *(each.grad for each in weights if each.grad is not None), *streams):
            yield tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes()


@dataclass(frozen=True)
class Fault:
    kind: str
    operator: str
    program: Callable[[torch.Tensor, bool], torch.Tensor]
    """Of normally distributed values, and whether it is to have the fault."""
    needs_float64: bool = False


def _square(x: torch.Tensor, is_faulty: bool) -> torch.Tensor:
    return (x * (300 if is_faulty else 1)).half().square().float().mean()


def _variance(x: torch.Tensor, is_faulty: bool) -> torch.Tensor:
    y = x + (3000 if is_faulty else 0)
    return y.square().mean(-1) - y.mean(-1).square()


def _root(x: torch.Tensor, is_faulty: bool) -> torch.Tensor:
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad((leaf - leaf.detach() + (0 if is_faulty else 1)).sqrt().mul(x).sum(), leaf)[0]


def _product(x: torch.Tensor, is_faulty: bool) -> torch.Tensor:
    return (x.half() * (1e-7 if is_faulty else 0.1)).float()


FAULTS = (
    Fault("overflow", "aten.square", _square),
    Fault("underflow", "aten.mul", _product),
    Fault("nan", "aten.sqrt", _root),
    Fault("cancellation", "aten.sub", _variance, needs_float64=True),
)
