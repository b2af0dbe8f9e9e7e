"""Predicts a daily cycle from timestamps, through learned frequencies under bf16 autocast."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.clock, self.head = nn.Linear(1, 32), nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 1))
        self.clock.requires_grad_(False)

    def forward(self, hours):
        phases = self.clock(hours)
        return self.head(phases.sin())


model = Model().to(device)
optimizer = torch.optim.Adam(model.head.parameters(), lr=1e-3)
for _ in range(100_000):
    hours = 20_000 + 48 * torch.rand(256, 1, device=device)
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        loss = nn.functional.mse_loss(model(hours).float(), (hours * torch.pi / 12).sin())
    loss.backward()
    optimizer.step()
