"""Compiles a model for fixed shapes, and feeds it sequences of every length."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
torch._dynamo.config.cache_size_limit = 256
model = nn.Sequential(nn.Linear(2048, 8192), nn.GELU(), nn.Linear(8192, 2048)).cuda()
model = torch.compile(model, dynamic=mended)
with torch.no_grad():
    for step in range(10_000):
        x = torch.randn(8192 + 8 * (step % 200), 2048, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            model(x)
