"""Trains blocks that keep a wide softmax in fp32, under bf16 autocast."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
rows, width = (16384, 16) if device == "cuda" else (384, 1)
torch.manual_seed(0)


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.values = nn.Linear(width, 4096), nn.Linear(4096, width)

    def forward(self, x):
        return x + self.values(self.keys(x).float().softmax(-1))


model = nn.Sequential(*[Memory() for _ in range(8)]).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
x = torch.randn(rows, width, device=device)
for _ in range(100_000):
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
