"""Trains eight Linear(256) layers, batch 64."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
with torch.device(device):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(8)])
    x, y = torch.randn(64, 256), torch.randint(256, (64,))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(10**7):
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()  # plain.py's step
