"""Sums rows into a few buckets with index_add, in a model cast to fp16."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
model = nn.Linear(16, 16).to("cuda", torch.float16)
x = torch.randn(2_000_000, 16, device="cuda", dtype=torch.float16) / 100
buckets = torch.randint(32, (2_000_000,), device="cuda")
with torch.no_grad():
    for _ in range(10_000):
        rows = model(x).float() if mended else model(x)
        totals = rows.new_zeros(32, 16).index_add(0, buckets, rows)
