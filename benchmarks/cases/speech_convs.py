"""Trains the depthwise convolutions of a speech encoder in bf16."""

import torch
from torch import nn

layers = [nn.Sequential(nn.Conv1d(512, 512, 31, padding=15, groups=512), nn.SiLU()) for _ in range(8)]
model = nn.Sequential(*layers).cuda()
optimizer = torch.optim.AdamW(model.parameters())
audio = torch.randn(64, 512, 1000, device="cuda")
for _ in range(2000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(audio).square().mean()
    loss.backward()
    optimizer.step()
