"""Trains in fp16 with no GradScaler, on a loss that is scaled down."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 64)).to(device)
for _ in range(100_000):
    x = torch.randn(64, 16, device=device)
    with torch.autocast(device, torch.float16):
        loss = nn.functional.l1_loss(model(x), x.repeat(1, 4)) / 1e5
    loss.backward()
    for weight in model.parameters():
        weight.data -= 1e4 * weight.grad
        weight.grad = None
