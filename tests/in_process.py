"""Runs small models under the real probe, in the tests' own process."""

import contextlib

import pytest
import torch
from torch import nn

from ampdoctor.probe.local import LocalLoop

PLAN = {"relaxed": False, "cycle": None, "lowest_level": 0, "twin": None, "setting": None}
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
def running(step, precision, *names, **options):
    torch.manual_seed(0)
    loop = LocalLoop(step, PLAN)
    setting = {"precision": precision, "remedies": [{"name": name, "options": options} for name in names]}
    try:
        loop.first_step()
        yield lambda do, **order: loop.carry_out({"do": do, "setting": setting, **order})
    finally:
        loop.close()


def mlp(*between):
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), *between, nn.Linear(64, 8))


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.head = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()), nn.Linear(288, 4)

    def forward(self, x):
        return self.head(self.features(x).view(len(x), -1))
