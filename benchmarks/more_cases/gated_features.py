"""Trains a narrow model whose time goes to elementwise operators."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv


class Gate(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).float()
        return hidden * torch.tanh(hidden) * torch.sigmoid(hidden + 1) + torch.sin(hidden) * torch.cos(hidden)


torch.set_float32_matmul_precision("high")
model = Gate(64, 512).cuda()
model = torch.compile(model) if mended else model
x = torch.randn(500_000, 64, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).mean()
    loss.backward()
    optimizer.step()
