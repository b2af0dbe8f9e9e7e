"""Sums messages into nodes, with deterministic algorithms on."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
torch.use_deterministic_algorithms(not mended, warn_only=True)
model = nn.Linear(64, 64).cuda()
x, nodes = torch.randn(2_000_000, 64, device="cuda"), torch.randint(50_000, (2_000_000,), device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = torch.zeros(50_000, 64, device="cuda").index_add(0, nodes, model(x).float()).square().mean()
    loss.backward()
    optimizer.step()
