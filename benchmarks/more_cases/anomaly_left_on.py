"""Trains an MLP with anomaly detection left on after a hunt for NaNs."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
torch.autograd.set_detect_anomaly(not mended)
model = nn.Sequential(*[nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(6)]).cuda()
x = torch.randn(16384, 2048, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
