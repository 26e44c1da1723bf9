"""A loss that turns NaN in its fourth step, when a batch holds a sequence that is all padding."""

import torch
from torch import nn


class AttentionPool(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.score = nn.Linear(width, 1, bias=False)

    def forward(self, x, is_padding):
        scores = self.score(x).masked_fill(is_padding, -torch.inf)
        return (scores.softmax(1) * x).sum(1)


torch.manual_seed(0)
model = nn.ModuleDict({"pool": AttentionPool(16), "head": nn.Linear(16, 1)})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    lengths = torch.tensor([8, 5, 3, max(3 - step, 0)])
    is_padding = (torch.arange(8) >= lengths[:, None])[..., None]
    loss = model["head"](model["pool"](torch.randn(4, 8, 16), is_padding)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
