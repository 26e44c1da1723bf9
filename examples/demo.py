"""Trains a small float16 model whose RMSNorm overflows. The loss stays finite, so nothing looks wrong.

Run it with `freebench run examples/demo.py`.
"""

import torch
from torch import nn


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        power = x.pow(2).mean(-1, keepdim=True)  # the fault: a value above 256 has no float16 square
        return x * (power + 1e-5).rsqrt() * self.gain


class Classifier(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.norm = RMSNorm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.norm(x))


torch.manual_seed(0)
model = Classifier(width=64, classes=4).half()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for step in range(5):
    features = torch.randn(32, 64).half()
    features[::4, 7] = 400  # one outlier channel, as large language models have
    loss = nn.functional.cross_entropy(model(features), features[:, :4].argmax(-1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
