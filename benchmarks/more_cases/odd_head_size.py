"""Masked attention with heads of 36, which the fused kernel takes in fp32 and refuses in half precision."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
mask = torch.ones(2048, 2048, dtype=torch.bool, device="cuda").tril()


class Attention(nn.Linear):
    def forward(self, x):
        q, k, v = super().forward(x).unflatten(-1, (48, -1)).transpose(1, 2).chunk(3, 1)
        return nn.functional.scaled_dot_product_attention(q, k, v, mask)


model = Attention(512, 48 * (40 if mended else 36)).cuda()
x = torch.randn(8, 2048, 512, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
