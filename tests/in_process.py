"""Runs small models under the real probe, in the tests' own process."""

import contextlib

import pytest
import torch
from torch import nn

from ampdoctor.probe.local import LocalLoop
from ampdoctor.tune.safety import judge_numbers

PLAN = {"relaxed": False, "cycle": None, "lowest_level": 0, "seed": None, "setting": None}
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


def checked(step, precision, *names, **options):
    bits = {"bf16": 7, "fp16": 10, "ieee": 23}[precision]
    with running(step, precision, *names, **options) as order:
        problem = order("block", settle=0, steps=6)["problem"]
        return problem or judge_numbers(order("check", steps=3, mantissa_bits=bits), bits)


def mlp(*between):
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), *between, nn.Linear(64, 8))


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.head = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()), nn.Linear(288, 4)

    def forward(self, x):
        return self.head(self.features(x).view(len(x), -1))


class Alternating(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + self.calls % 2)
