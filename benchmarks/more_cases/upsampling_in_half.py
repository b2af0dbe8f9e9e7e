"""Trains a segmentation head that is cast to bf16 and upsamples 16 times."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
model = nn.Conv2d(256, 32, 1).to("cuda", torch.bfloat16)
x = torch.randn(16, 256, 32, 32, device="cuda", dtype=torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for _ in range(10_000):
    optimizer.zero_grad()
    nn.functional.interpolate(
        model(x).float() if mended else model(x), scale_factor=16, mode="bilinear"
    ).mean().backward()
    optimizer.step()
