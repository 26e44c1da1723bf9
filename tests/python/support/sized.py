"""A language model with many tensors that are large enough to be moved, and its true gradient error."""

import contextlib
import copy

import torch
from torch import nn
from torch.nn import functional

WIDTH, WORDS, FAULTY = 128, 2048, 1


class Block(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.offset = offset
        self.norm, self.query, self.key = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.norm(x)[:, None]
        x = x + functional.scaled_dot_product_attention(self.query(normed), self.key(normed), normed)[:, 0]
        added = self.down(functional.gelu(self.up(self.norm(x))))
        if self.offset:
            added = (added + self.offset) - self.offset  # culprit
        return x + added


class Model(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.Sequential(*(Block(offset * (index == FAULTY)) for index in range(3)))

    def forward(self, words):
        return functional.cross_entropy(self.head(self.blocks(self.table(words))).flatten(0, 1), words.flatten())


def make(dtype, is_faulty, device="cpu"):
    torch.manual_seed(0)
    model = Model(is_faulty * 4 / torch.finfo(dtype).eps).to(device, dtype)
    return model, torch.randint(WORDS, (2, 4, 64)).to(device)


def gradient(model, batches):
    for words in batches:
        model(words).backward()
    return torch.cat([each.grad.cpu().double().flatten() for each in model.parameters()])


def true_error(dtype, is_faulty, device="cpu"):
    model, batches = make(dtype, is_faulty, device)
    wide = gradient(copy.deepcopy(model).cpu().double(), batches.cpu())
    return float((gradient(model, batches) - wide).norm() / wide.norm())


def train(dtype, is_faulty, watch=None, device="cpu", steps=1, **options):
    """Two microbatches in each step. Returns the run, and the weights."""
    model, batches = make(dtype, is_faulty, device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, betas=(0.9, 0.95), **options)
    with watch(model) if watch else contextlib.nullcontext() as run:
        for _ in range(steps):
            for words in batches:
                model(words).backward()
            optimizer.step()
            optimizer.zero_grad()
    return run, {name: each.cpu() for name, each in model.state_dict().items()}
