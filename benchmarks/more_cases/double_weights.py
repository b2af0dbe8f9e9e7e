"""Trains under autocast after casting the model to match NumPy's float64."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
model = nn.Sequential(*[nn.Sequential(nn.Linear(4096, 4096), nn.GELU()) for _ in range(3)]).cuda()
x = torch.randn(4096, 4096, device="cuda")
if not mended:
    model, x = model.double(), x.double()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
