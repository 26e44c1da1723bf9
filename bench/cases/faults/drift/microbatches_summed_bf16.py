"""The gradients of 256 microbatches pile up in a bfloat16 .grad, and only then go to the float32 master weights."""

import torch

SOURCE = "https://github.com/deepspeedai/DeepSpeed/issues/2768"
KIND = "absorption"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    x = 0.5 + torch.randn(2, 256, 8, 16, generator=g)
    return x.bfloat16(), (x @ torch.randn(16, 8, generator=g)).bfloat16()


@torch.enable_grad()
def train(xs, ys, drain):
    master = torch.zeros(16, 8, dtype=torch.promote_types(xs.dtype, torch.float32), requires_grad=True)
    optimizer = torch.optim.SGD([master], lr=0.1)
    for x_step, y_step in zip(xs, ys, strict=False):
        w = master.detach().to(xs.dtype, copy=True).requires_grad_()
        master.grad = torch.zeros_like(master)
        for x, y in zip(x_step, y_step, strict=False):
            loss = torch.nn.functional.mse_loss(x @ w, y) / len(x_step)
            loss.backward()  # culprit
            if drain:
                master.grad += w.grad
                w.grad = None
        if not drain:
            master.grad += w.grad
        optimizer.step()
    return master.detach()


def exact(xs, ys):
    return train(xs, ys, True)


def faulty(xs, ys):
    return train(xs, ys, False)


def healthy(xs, ys):
    return train(xs, ys, True)
