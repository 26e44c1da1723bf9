"""Router probabilities are cast to bf16 before top-k, so near-ties pick other experts."""

import torch

SOURCE = "https://github.com/ViperEkura/AstrAI/pull/57"
KIND = "rounding"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(6)
    tokens = torch.randn(1024, 128, generator=g).bfloat16()
    gate = (torch.randn(64, 128, generator=g) * 0.01).bfloat16()  # a router early in training
    return tokens, gate


def faulty(tokens, gate):
    wide = torch.promote_types(tokens.dtype, torch.float32)
    probs = (tokens.to(wide) @ gate.to(wide).T).softmax(-1)
    probs = probs.to(tokens.dtype)  # culprit
    top, chosen = probs.topk(2, -1)  # culprit
    return torch.zeros_like(probs).scatter(-1, chosen, top)


def healthy(tokens, gate):
    wide = torch.promote_types(tokens.dtype, torch.float32)
    probs = (tokens.to(wide) @ gate.to(wide).T).softmax(-1)
    top, chosen = probs.topk(2, -1)
    return torch.zeros_like(probs).scatter(-1, chosen, top).to(tokens.dtype)
