"""A model that learns in float32 and stalls in bfloat16, which cannot count beyond 256."""

import torch
from torch import nn


class Positions(nn.Module):
    def forward(self, x):
        position = torch.arange(x.shape[1]).to(x.dtype)
        angle = position.float()[:, None] * torch.logspace(0, -2, x.shape[2])
        return x + angle.sin().to(x.dtype)


torch.manual_seed(0)
model = nn.Sequential(Positions(), nn.Linear(16, 1)).bfloat16()
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
target = torch.arange(2048.0).sin()[:, None]
for step in range(3):
    loss = (model(0.1 * torch.randn(2, 2048, 16).bfloat16()).float() - target).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
