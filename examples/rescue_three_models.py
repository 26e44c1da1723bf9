"""Trains three small models that fail in 16 bits, rescues each, and plots its loss beside float32's.

Run it with `python examples/rescue_three_models.py [folder for the plots]`.
"""

import contextlib
import sys
from pathlib import Path

import freebench
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn import functional


class RMSNorm(nn.Module):
    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()  # a value above 256 has no float16 square


class Overflow(nn.Module):
    """A classifier of large features."""

    title, dtype, rate, steps = "A float16 RMSNorm overflows", torch.float16, 0.5, 200

    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.head = nn.Linear(32, 32), RMSNorm(), nn.Linear(32, 4)

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=self.rate)

    def batch(self):
        features = torch.randn(256, 32)
        labels = (features[:, :4] + 0.5 * torch.randn(256, 4)).argmax(-1)
        return (300 * features).to(self.head.weight.dtype), labels

    def forward(self, features, labels):
        return functional.cross_entropy(self.head(self.norm(self.hidden(features))).float(), labels)


class Rotary(nn.Module):
    def forward(self, x):
        rates = 100 ** -torch.linspace(0, 1, x.shape[-1] // 2)
        positions = torch.arange(x.shape[-2]).to(x.dtype)  # bfloat16 holds only every fourth position after 512
        angles = positions[:, None] * rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Positions(nn.Module):
    """One attention head that must name the previous token, with float32 weights under autocast."""

    title, dtype, rate, steps = "bfloat16 rotary positions merge", torch.bfloat16, 0.02, 200

    def __init__(self):
        super().__init__()
        self.embedding, self.rotary, self.head = nn.Embedding(16, 32), Rotary(), nn.Linear(32, 16)
        self.query, self.key, self.value = (nn.Linear(32, 32) for _ in range(3))
        self.autocast = False

    def to(self, dtype):
        self.autocast = dtype != torch.float32
        return self

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), lr=self.rate)

    def batch(self):
        tokens = torch.randint(16, (1, 1, 1024))
        return tokens, torch.where(torch.rand(1024) < 0.3, torch.randint(16, (1024,)), tokens.flatten().roll(1))

    def forward(self, tokens, labels):
        with torch.autocast("cpu", self.dtype, enabled=self.autocast):
            x = self.embedding(tokens)
            query, key = self.rotary(self.query(x)), self.rotary(self.key(x))
            mixed = functional.scaled_dot_product_attention(query, key, self.value(x), is_causal=True)
            return functional.cross_entropy(self.head(mixed)[0, 0], labels)


class Absorption(nn.Module):
    """A regression that is fine-tuned with a small learning rate."""

    title, dtype, rate, steps = "bfloat16 weights absorb their updates", torch.bfloat16, 1e-3, 400

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 8, bias=False)
        nn.init.uniform_(self.linear.weight, 1, 2)
        self.target = self.linear.weight.detach() + 0.1 * torch.randn(8, 32)

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), lr=self.rate)

    def batch(self):
        x = torch.randn(256, 32)
        return x.to(self.linear.weight.dtype), x @ self.target.T + 0.5 * torch.randn(256, 8)

    def forward(self, x, y):
        return functional.mse_loss(self.linear(x).float(), y)


def train(kind, dtype, rescued=False, out="freebench-out"):
    """Returns the losses, and the rescue if one was asked for."""
    torch.manual_seed(0)
    model = kind().to(dtype)
    optimizer = model.optimizer()

    def step(model, batch):
        loss = model(*batch)
        loss.backward()
        optimizer.step()  # the update
        optimizer.zero_grad()
        return loss

    result, engine = None, contextlib.nullcontext()
    if rescued:
        result = freebench.rescue(model, model.batch(), step=step, out=out)
        if result.casts_cost is not None:
            freebench.apply(model, result.plan)
        else:
            engine = freebench.watch(model, plan=result.file, out=out)
    torch.manual_seed(1)
    with engine:
        losses = [step(model, model.batch()).item() for _ in range(kind.steps)]
    return losses, result


def ending(losses):
    return sum(losses[-20:]) / 20


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for kind in (Overflow, Positions, Absorption):
        name = str(kind.dtype).removeprefix("torch.")
        curves = {
            "float32": train(kind, torch.float32)[0],
            name: train(kind, kind.dtype)[0],
            f"{name}, rescued": train(kind, kind.dtype, rescued=True)[0],
        }
        print(kind.title + ":", "; ".join(f"{label} ends at {ending(losses):.4f}" for label, losses in curves.items()))
        figure = Figure(figsize=(6, 3), layout="constrained")
        axes = figure.subplots()
        styles = [{"color": "0.7", "linewidth": 4}, {"color": "tab:red"}, {"color": "tab:blue", "linewidth": 1}]
        for (label, losses), style in zip(curves.items(), styles, strict=True):
            axes.plot(losses, label=label, **style)
        axes.set(title=kind.title, xlabel="step", ylabel="loss")
        axes.legend()
        figure.savefig(folder / f"rescue-{kind.__name__.lower()}.png", dpi=90)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "freebench-out"))
