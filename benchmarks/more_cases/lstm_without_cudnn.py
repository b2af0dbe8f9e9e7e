"""Trains an LSTM with cuDNN switched off."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
torch.backends.cudnn.enabled = mended
model = nn.LSTM(512, 512).cuda()
x = torch.randn(64, 128, 512, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16):
        loss = model(x)[0].square().mean()
    loss.backward()
    optimizer.step()
