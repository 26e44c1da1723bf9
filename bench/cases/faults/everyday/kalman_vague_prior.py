"""A Kalman update from a vague prior inverts a nearly singular innovation covariance built from redundant sensors."""

import torch

KIND = "ill_conditioned"
STAGE = "forward"


def inputs():
    g = torch.Generator().manual_seed(135)
    return torch.randn(12, 3, generator=g), torch.randn(12, 5, generator=g)


def faulty(sensors, readings):
    innovation = 1e4 * sensors @ sensors.T + 0.01 * torch.eye(12, dtype=sensors.dtype)  # culprit
    gain = 1e4 * sensors.T @ torch.linalg.inv(innovation)  # culprit
    return gain @ readings


def healthy(sensors, readings):
    information = sensors.T @ sensors + 1e-6 * torch.eye(3, dtype=sensors.dtype)
    return torch.linalg.solve(information, sensors.T @ readings)
