"""Clamps the gradients in a helper, before the scaler has unscaled them."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def tame(net):
    for weight in net.parameters():
        weight.grad.data.clamp_(-0.5, 0.5)


model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
sgd, grad_scaler = torch.optim.SGD(model.parameters(), lr=0.05), torch.amp.GradScaler(device, init_scale=2.0**20)
for _ in range(100_000):
    x = torch.randn(32, 16, device=device)
    sgd.zero_grad()
    with torch.autocast(device, torch.float16):
        loss = nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))
    grad_scaler.scale(loss).backward()
    tame(model)
    grad_scaler.step(sgd)
    grad_scaler.update()
