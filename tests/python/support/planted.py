"""A 12-layer transformer in which a fault can be planted in one layer."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, LENGTH, FAULTY = 32, 2, 512, 7


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.fault = None

    def forward(self, x):
        if self.fault == "float16 RMSNorm":
            x = x.half()
            power = x.pow(2).mean(-1, keepdim=True)  # float16 RMSNorm
            return (x * (power + 1e-5).rsqrt()).float() * self.gain
        mean = x.mean(-1, keepdim=True)
        if self.fault == "one-pass variance":
            variance = x.square().mean(-1, keepdim=True) - mean.square()  # one-pass variance
        else:
            variance = (x - mean).square().mean(-1, keepdim=True)
        return (x - mean) * (variance + 1e-5).rsqrt() * self.gain


class Rotary(nn.Module):
    fault = None

    def forward(self, x):
        rates = 10000 ** -torch.linspace(0, 1, x.shape[-1] // 2)
        positions = torch.arange(x.shape[-2], dtype=torch.float32)
        if self.fault == "bfloat16 rotary positions":
            positions = positions.bfloat16()  # bfloat16 rotary positions
        angles = positions[:, None] * rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.rotary, self.second_norm = Norm(), Rotary(), Norm()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(self.rotary(q), self.rotary(k), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        hidden = self.up(self.second_norm(x).to(self.up.weight.dtype))
        return x + self.down(functional.gelu(hidden).float())


class Transformer(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(100, WIDTH), Norm(), nn.Linear(WIDTH, 100)
        self.layers = nn.Sequential(*(Layer() for _ in range(12)))
        self.offset = offset

    def forward(self, tokens):
        logits = self.head(self.norm(self.layers(self.embedding(tokens[:, :-1]) + self.offset)))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[0, 1:])
