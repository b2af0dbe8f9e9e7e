"""Serves single requests from a wide fp32 model under bf16 autocast."""

import torch
from torch import nn

with torch.device("cuda"):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(12288, 12288), nn.SiLU()) for _ in range(12)]).eval()
with torch.inference_mode():
    for _ in range(5000):
        with torch.autocast("cuda", torch.bfloat16):
            reply = model(torch.randn(1, 12288, device="cuda"))
