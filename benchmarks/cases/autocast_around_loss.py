"""Trains a wide MLP; autocast was added and nothing got faster."""

import torch
from torch import nn

model = nn.Sequential(*[nn.Sequential(nn.Linear(4096, 4096), nn.GELU()) for _ in range(4)]).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
x, y = torch.randn(2, 8192, 4096, device="cuda")
for _ in range(1000):
    optimizer.zero_grad()
    prediction = model(x)
    with torch.autocast("cuda", torch.bfloat16):
        loss = nn.functional.mse_loss(prediction, y)
    loss.backward()
    optimizer.step()
