"""An RMS norm squares large activations in fp16. It divides by the infinity, so the loss stays finite."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(32, 64), nn.Linear(64, 4)

    def forward(self, x):
        hidden = self.first(x)
        power = (hidden * hidden).mean(-1, keepdim=True)
        return self.last(hidden / power.sqrt())


model = Normed().to(device)
optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.05), torch.amp.GradScaler(device, init_scale=128)
for _step in range(100_000):
    x = torch.randn(32, 32, device=device)
    with torch.autocast(device, torch.float16):
        loss = nn.functional.mse_loss(model(400 * x), x[:, :4])
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
