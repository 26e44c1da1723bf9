"""A checkpoint halves its size by storing Adam's moments in float16. The second moment becomes zero, and the
resumed run leaps."""

import io

import torch

SOURCE = "https://github.com/ultralytics/ultralytics/pull/24085"
KIND = "underflow"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(1)
    return (2e-4 * (torch.randn(128, generator=g) + torch.randn(60, 128, generator=g)),)


@torch.enable_grad()
def train(batches, halved):
    w = torch.zeros_like(batches[0], requires_grad=True)
    optimizer = torch.optim.AdamW([w], lr=1e-3)
    for n, batch in enumerate(batches):
        if n == 50:
            saved, file = optimizer.state_dict(), io.BytesIO()
            for name in halved:
                saved["state"][0][name] = saved["state"][0][name].half()  # culprit
            torch.save(saved, file)
            file.seek(0)
            optimizer = torch.optim.AdamW([w], lr=1e-3)
            optimizer.load_state_dict(torch.load(file))
        optimizer.zero_grad()
        (w * batch).sum().backward()
        optimizer.step()
    return w.detach()


def exact(batches):
    return train(batches, [])


def faulty(batches):
    return train(batches, ["exp_avg", "exp_avg_sq"])


def healthy(batches):
    return train(batches, ["exp_avg"])
