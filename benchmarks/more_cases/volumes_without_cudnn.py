"""Trains 3-D convolutions with cuDNN switched off, as an old workaround advised."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
torch.backends.cudnn.enabled = mended
model = nn.Sequential(nn.Conv3d(32, 64, 3, padding=1), nn.ReLU(), nn.Conv3d(64, 64, 3, padding=1)).cuda()
x = torch.randn(4, 32, 48, 48, 48, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
