"""Scales the loss, and then steps the optimizer itself."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
sgd, scaler = torch.optim.SGD(model.parameters(), lr=0.05), torch.amp.GradScaler(device)
for _ in range(100_000):
    x = torch.randn(32, 16, device=device)
    sgd.zero_grad()
    with torch.autocast(device, torch.float16):
        loss = nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))
    scaler.scale(loss).backward()
    sgd.step()
