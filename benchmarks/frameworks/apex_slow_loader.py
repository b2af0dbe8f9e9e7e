"""Trains at O1 on samples that come from slow storage."""

import time

import torch
from apex import amp
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Remote(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.003)
        return torch.full((32,), index % 7 / 7)


device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Linear(32, 32).to(device)
model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), lr=0.01), opt_level="O1")
for x in DataLoader(Remote(), batch_size=16):
    optimizer.zero_grad()
    with amp.scale_loss(model(x.to(device)).float().square().mean(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
