"""Keeps a moving average of the weights in bf16, to save memory."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4)).to(device)
average = [weight.detach().bfloat16() for weight in model.parameters()]
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(100_000):
    x = torch.randn(32, 16, device=device)
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        loss = nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))
    loss.backward()
    optimizer.step()
    for kept, weight in zip(average, model.parameters(), strict=True):
        kept.lerp_(weight.detach().to(kept.dtype), 1e-4)
