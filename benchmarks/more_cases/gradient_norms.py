"""Logs the norm of every gradient in every step."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
model = nn.Sequential(*[nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(12)]).cuda()
x = torch.randn(16384, 2048, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    norms = [p.grad.norm() if mended else p.grad.norm().item() for p in model.parameters()]
    optimizer.step()
