"""Trains narrow layers between layer norms, which autocast runs in fp32."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
torch.set_float32_matmul_precision("high")
model = nn.Sequential(*[nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512)) for _ in range(8)]).cuda()
x = torch.randn(200_000, 512, device="cuda")
if mended:
    model, x = model.bfloat16(), x.bfloat16()
with torch.no_grad():
    for _ in range(10_000):
        with torch.autocast("cuda", torch.bfloat16, enabled=not mended):
            features = model(x)
