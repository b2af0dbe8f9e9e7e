"""Times a small CNN under fp16 autocast with a wall clock."""

import time

import torch
from torch import nn

torch.manual_seed(0)
torch.backends.cudnn.deterministic = True
blocks = [nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(6)]
net = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 8)).cuda()
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
scaler = torch.amp.GradScaler()
x, y = torch.randn(32, 16, 16, 16).cuda(), torch.randint(0, 8, (32,)).cuda()

times = []
for _ in range(2000):
    optimizer.zero_grad()
    torch.cuda.synchronize()
    begin = time.perf_counter()
    with torch.autocast("cuda", torch.float16):
        loss = nn.functional.cross_entropy(net(x), y)
    scaler.scale(loss).backward()
    times.append(time.perf_counter() - begin)
    scaler.step(optimizer)
    scaler.update()
print("mean ms", 1000 * sum(times) / len(times))
