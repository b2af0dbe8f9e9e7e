"""Trains convolutions on crops of random size, with cudnn.benchmark on."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
torch.backends.cudnn.benchmark = True
model = nn.Sequential(nn.Conv2d(128, 128, 3), nn.ReLU(), nn.Conv2d(128, 128, 3)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    size = (192, 192) if mended else torch.randint(96, 192, (2,)).tolist()
    x = torch.randn(32, 128, *size, device="cuda")
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
