"""Compares readings that drift upwards with prototypes in fp16, and stops at the first NaN."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Prototypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(4, 64))

    def forward(self, x):
        gaps = x[:, None] - self.centres
        squares = torch.einsum("bkd,bkd->bk", gaps, gaps)
        return -squares.float().sqrt()


model = Prototypes().to(device)
optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler(device, init_scale=256)
for step in range(100_000):
    x = torch.randn(16, 64, device=device) + step / 10
    with torch.autocast(device, torch.float16):
        loss = nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))
    assert loss.isfinite(), f"no finite loss in step {step}"
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
