"""Grouped-query attention with a mask, without cuDNN attention, as on a GPU before Hopper."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
torch.backends.cuda.enable_cudnn_sdp(False)
mask = torch.ones(2048, 2048, dtype=torch.bool, device="cuda").tril()


class Attention(nn.Linear):
    def forward(self, x):
        q, k, v = super().forward(x).unflatten(-1, (20, 64)).transpose(1, 2).split([16, 2, 2], 1)
        if mended:
            k, v = k.repeat_interleave(8, 1), v.repeat_interleave(8, 1)
        return nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=not mended)


model = Attention(1024, 20 * 64).cuda()
x = torch.randn(8, 2048, 1024, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
