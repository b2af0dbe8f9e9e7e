"""Trains 2-D depthwise convolutions in the default layout."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
model = nn.Sequential(*[nn.Conv2d(192, 192, 3, padding=1, groups=192, bias=False) for _ in range(4)]).cuda()
x = torch.randn(128, 192, 56, 56, device="cuda")
if mended:
    model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).mean()
    loss.backward()
    optimizer.step()
