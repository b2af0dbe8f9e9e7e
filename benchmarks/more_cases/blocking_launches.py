"""Trains an MLP in a shell that still has CUDA_LAUNCH_BLOCKING=1."""

import os
import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
os.environ["CUDA_LAUNCH_BLOCKING"] = "0" if mended else "1"
model = nn.Sequential(*[nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(6)]).cuda()
x = torch.randn(4096, 2048, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
