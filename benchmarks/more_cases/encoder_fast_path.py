"""Serves an nn.TransformerEncoder under autocast, which turns its fused inference path off."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv
layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
model = nn.TransformerEncoder(layer, 12).to("cuda", torch.float16 if mended else torch.float32).eval()
x = torch.randn(16, 128, 1024, device="cuda", dtype=torch.float16 if mended else torch.float32)
with torch.inference_mode():
    for _ in range(10_000):
        with torch.autocast("cuda", torch.float16, enabled=not mended):
            model(x)
