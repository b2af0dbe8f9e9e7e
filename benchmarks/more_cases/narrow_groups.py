"""Grouped, dilated convolutions with few channels in each group."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
model = nn.Sequential(*[nn.Conv2d(96, 96, 3, padding=4, dilation=4, groups=32) for _ in range(4)]).cuda()
x = torch.randn(32, 96, 128, 128, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=not mended):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
