"""Trains a small network in float32. One layer's input has an outlier feature, as those of large models do."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 16)
)
with torch.no_grad():
    model[2].weight[7] *= 300
    model[4].weight[:, 7] /= 300

optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for step in range(3):
    x = torch.randn(128, 64)
    loss = (model(x) - x[:, :16]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
