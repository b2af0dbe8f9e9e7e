"""Message passing in fp16 over a graph whose edges meet in a few hubs."""

import torch
from torch import nn


class Messages(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.score = nn.Linear(16, 16), nn.Linear(16, 8)

    def forward(self, nodes, senders):
        hidden = self.encode(nodes)
        return self.score(hidden.gather(0, senders[:, None].expand(-1, 16)))


model = Messages().cuda()
optimizer = torch.optim.Adam(model.parameters())
scaler = torch.amp.GradScaler()
nodes, senders = torch.randn(64, 16, device="cuda"), torch.randint(0, 64, (2_000_000,), device="cuda")
for _ in range(2000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16):
        loss = model(nodes, senders).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
