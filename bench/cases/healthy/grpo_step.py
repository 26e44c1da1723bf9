"""Takes GRPO steps, whose loss is zero by construction, and sums the loss for a log as the Trainer does."""

import copy

import torch


def main():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(64, 32), torch.nn.Linear(32, 64))
    reference, optimizer, logged = (
        copy.deepcopy(model),
        torch.optim.AdamW(model.parameters(), lr=1e-5),
        torch.tensor(0.0),
    )

    def log_p(model, ids):
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(ids[:, :-1])
        return logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]

    for _ in range(3):
        ids, rewards = torch.randint(64, (4, 7)), torch.randint(5, 12, (4,)).float()
        advantage = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
        now = log_p(model, ids)
        with torch.no_grad():
            before = log_p(reference, ids)
        divergence = (before - now).exp() - (before - now) - 1
        loss = (0.04 * divergence - (now - now.detach()).exp() * advantage).mean()
        loss.backward()
        logged += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
