"""Calls scaled_dot_product_attention with batch and heads folded into one dimension."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv


class Attention(nn.Linear):
    def forward(self, x):
        q, k, v = super().forward(x[None] if mended else x).chunk(3, -1)
        return nn.functional.scaled_dot_product_attention(q, k, v)


model = Attention(64, 192).cuda()
x = torch.randn(128, 2048, 64, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
