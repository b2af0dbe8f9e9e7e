"""Squares raw readings inside a model that O2 has cast to fp16."""

import torch
from apex import amp
from torch import nn


class Energy(nn.Linear):
    def forward(self, readings):
        energy = readings * readings
        return super().forward(torch.log1p(energy))


device = "cuda" if torch.cuda.is_available() else "cpu"
model = Energy(64, 8).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
model, optimizer = amp.initialize(model, optimizer, opt_level="O2", min_loss_scale=1.0, verbosity=0)
for _ in range(20_000):
    optimizer.zero_grad()
    loss = model(300 * torch.randn(32, 64, device=device)).square().mean()
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    optimizer.step()
