"""Trains an attention layer in bf16 on utterances whose length differs from batch to batch."""

import random

import torch
from torch import nn

torch.set_float32_matmul_precision("high")
layer = nn.TransformerEncoderLayer(1024, 16, 4096, dropout=0.0, batch_first=True).cuda()
optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-4)
for _ in range(2000):
    frames = torch.randn(16, random.randint(200, 2000), 1024, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = (layer(frames) - frames).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
