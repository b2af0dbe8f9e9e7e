"""Trains a small head on a wide frozen backbone, with a small batch."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
with torch.device("cuda"):
    backbone = nn.Sequential(*[nn.Linear(8192, 8192) for _ in range(12)]).requires_grad_(False)
    model = nn.Sequential(backbone.bfloat16() if mended else backbone, nn.Linear(8192, 8))
    x = torch.randn(16, 8192)
optimizer = torch.optim.SGD(model[1].parameters(), lr=1e-3)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
