"""Needs a quarter more memory than the GPU has, nearly all for activations. Its argument is the number of steps."""

import sys

import torch
from torch import nn

with torch.device("cuda"):
    model = nn.Sequential(*[nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(24)])
    x = torch.randn(round(1.25 * torch.cuda.mem_get_info()[1] / 1.05e9), 1024, 1024)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(int(sys.argv[1])):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
print(f"done, with a peak of {torch.cuda.max_memory_allocated() / 2**30:.1f} GB")
