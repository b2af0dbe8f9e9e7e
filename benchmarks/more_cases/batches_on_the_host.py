"""Draws each batch on the CPU, inside the loop."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
model = nn.Sequential(*[nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(4)]).cuda()
x = torch.randn(4096, 2048, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    x = torch.randn(4096, 2048, device="cuda" if mended else "cpu").cuda()
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
