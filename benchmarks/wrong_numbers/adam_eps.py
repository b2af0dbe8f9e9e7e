"""Trains a model that was cast to fp16 with Adam's usual eps."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).to(device).half()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for _ in range(100_000):
    x = torch.randn(32, 16, device=device).half()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x).float(), x[:, :4].argmax(1)).backward()
    optimizer.step()
