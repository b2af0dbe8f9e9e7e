"""Trains in fp16 with a GradScaler and an optimizer that is not fused."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
model = nn.Sequential(*[nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(16)]).cuda()
x = torch.randn(32768, 1024, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=mended)
scaler = torch.amp.GradScaler()
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16):
        loss = model(x).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
