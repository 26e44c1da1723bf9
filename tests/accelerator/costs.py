"""Counts what the steps of a training cost on the simulated device."""

import contextlib

import freebench
import models
import torch


def mlp():
    layers = [each for _ in range(4) for each in (torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.GELU())]
    return models.ImageClassifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 64), *layers))


def counts_of_steps(sim, make, autocast, options, steps=3, device=None):
    torch.manual_seed(0)
    model, counted = make().to(device or sim.PLAIN), []
    optimizer = torch.optim.AdamW(model.parameters())
    batch = [each.to(device or sim.PLAIN) for each in model.batch(torch.float32)]
    with contextlib.nullcontext() if options is None else freebench.watch(model, quiet=True, **options):
        for _ in range(steps):
            with sim.counting() as counts:
                optimizer.zero_grad()
                with torch.autocast("sim", torch.bfloat16, enabled=autocast):
                    loss = model(*batch)
                loss.backward()
                optimizer.step()
            counted.append(counts)
    return counted
