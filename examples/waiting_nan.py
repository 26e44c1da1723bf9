"""A classifier that trains well until a batch brings an empty text. `freebench fuzz` finds that today."""

import torch


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(100, 32), torch.nn.Linear(32, 4)

    def pool(self, x, mask):
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def forward(self, tokens, mask):
        return self.head(self.pool(self.embedding(tokens), mask))


def batch():
    return torch.randint(100, (8, 12)), torch.arange(12) < torch.randint(3, 13, (8, 1)), torch.randint(4, (8,))


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(20):
        tokens, mask, labels = batch()
        torch.nn.functional.cross_entropy(model(tokens, mask), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
