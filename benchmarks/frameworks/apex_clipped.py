"""Trains at O1, and clips the master gradients as apex's manual says."""

import torch
from apex import amp
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(128, 128), nn.LayerNorm(128)))).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model, optimizer = amp.initialize(model, optimizer, opt_level="O1")
for _ in range(100_000):
    x = torch.randn(512, 128, device=device)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), x)
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
    optimizer.step()
