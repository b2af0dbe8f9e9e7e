"""Two ranks reduce large fp32 gradients over gloo. Run it with torchrun --nproc-per-node 2."""

import sys

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

mended = "--mended" in sys.argv
torch.distributed.init_process_group("gloo")
model = nn.Sequential(*[nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(4)]).cuda()
x = torch.randn(4096, 2048, device="cuda")
model = nn.parallel.DistributedDataParallel(model)
if mended:
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for _ in range(10_000):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
