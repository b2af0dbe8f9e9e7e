"""Runs small models under the real probe, in the tests' own process."""

import contextlib

import pytest
import torch
from torch import nn

from ampdoctor.probe import wire
from ampdoctor.probe.torch.local import LocalAdapter

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def trainer(model, shape, device="cpu", scale=1.0, optimizer=None):
    model.to(device)
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        model(scale * torch.randn(shape, device=device)).square().mean().backward()
        optimizer.step()

    return step


@contextlib.contextmanager
def running(step, precision):
    """Gives a function that carries out an order, in this precision or under another precision or setting."""
    torch.manual_seed(0)
    adapter = LocalAdapter(step, wire.Measuring(), "")
    try:
        adapter.first_step()
        yield lambda order, under=precision: adapter.run(
            wire.Request(order, wire.Setting(under) if isinstance(under, str) else under)
        )
    finally:
        adapter.close()


def mlp(*between):
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), *between, nn.Linear(64, 8))


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.head = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()), nn.Linear(288, 4)

    def forward(self, x):
        return self.head(self.features(x).view(len(x), -1))
