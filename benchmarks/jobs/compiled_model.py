"""Trains a wide MLP that the script compiles."""

import torch
from torch import nn

model = torch.compile(nn.Sequential(nn.Linear(4096, 8192), nn.GELU(), nn.Linear(8192, 4096)).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
x = torch.randn(8192, 4096, device="cuda")
for _ in range(10**6):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = nn.functional.mse_loss(model(x).float(), x)
    loss.backward()
    optimizer.step()
