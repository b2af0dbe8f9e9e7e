"""Trains at O2, with an update after every second batch."""

import torch
from apex import amp
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 16)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
model, optimizer = amp.initialize(model, optimizer, opt_level="O2")
for number in range(100_000):
    x = torch.randn(512, 256, device=device)
    loss = nn.functional.cross_entropy(model(x), x[:, :16].argmax(1)) / 2
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    if number % 2:
        optimizer.step()
        optimizer.zero_grad()
