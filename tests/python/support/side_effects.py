"""Programs whose calls write, draw or keep state."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def in_place(x):
    x.add_(1).add_(x)
    x[1:, ::2].exp_()
    return [x]


def out_argument(x):
    values, indices = x.new_empty(0), torch.empty(0, dtype=torch.long)
    torch.max(x, 0, out=(values, indices))
    torch.mul(x, x, out=x)
    return [x, values, indices]


def random_operators(x):
    own = torch.Generator().manual_seed(1)
    attended = functional.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5)
    sampled = torch.normal(x, 1.0, generator=own)
    return [attended, sampled, functional.dropout(x, inplace=True), functional.rrelu(x, training=True), own.get_state()]


def running_statistics(x):
    norms = [nn.BatchNorm1d(8).to(x.dtype), nn.InstanceNorm1d(8, track_running_stats=True).to(x.dtype)]
    return [norms[0](x), norms[1](x.T[None]), *norms[0].buffers(), *norms[1].buffers()]


def renormalised_embedding(x):
    return [functional.embedding(torch.tensor([0, 2, 2]), x, max_norm=0.5), x]


def real_infinity(x):
    x[0, 0] = torch.inf
    return [x * 2, x]


def optimizers(x):
    weights = []
    for flavour in ({"foreach": True}, {"fused": True}):
        weight = nn.Parameter(x.clone())
        optimizer = torch.optim.AdamW([weight], lr=0.1, **flavour)
        for _ in range(2):
            weight.grad = x.sin()
            optimizer.step()
        weights += [weight, *optimizer.state[weight].values()]
    return weights


def checkpointing(x):
    block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh()).to(x.dtype)
    x.requires_grad_()
    checkpoint(block, checkpoint(block, x, use_reentrant=True), use_reentrant=False).sum().backward()
    return [x.grad, block[0].weight.grad]


def inference(x):
    with torch.inference_mode():
        y = functional.linear(x, x)
        return [y.relu_()]


PROGRAMS = [
    in_place,
    out_argument,
    random_operators,
    running_statistics,
    renormalised_embedding,
    real_infinity,
    optimizers,
    checkpointing,
    inference,
]
