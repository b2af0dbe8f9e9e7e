"""Trains a large model on a tiny batch, so that its state is nearly all of its memory."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
width = 8192 if device == "cuda" else 1024
with torch.device(device):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(8)])
    x, y = torch.randn(2, 8, width)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, foreach=True)
for _ in range(100_000):
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
