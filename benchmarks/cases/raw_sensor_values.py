"""Regression in fp16 on readings that were never normalised; the loss does not fall."""

import torch
from torch import nn

model = nn.Sequential(
    nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.LayerNorm(4096), nn.Linear(4096, 8)
).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scaler = torch.amp.GradScaler()
readings, targets = 50_000 * torch.randn(16384, 4096, device="cuda"), torch.randn(16384, 8, device="cuda")
for _ in range(2000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16):
        loss = nn.functional.mse_loss(model(readings), targets)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
