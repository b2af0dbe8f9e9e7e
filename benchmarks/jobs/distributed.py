"""Trains an MLP under torchrun: distributed.py ddp|fsdp|fsdp2 [STEPS]."""

import os
import sys
import time

import torch
from torch import distributed, nn
from torch.distributed import fsdp

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
width = 4096 if device.type == "cuda" else 128
model = nn.Sequential(*[nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(4)]).to(device)
if sys.argv[1] == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif sys.argv[1] == "fsdp":
    model = fsdp.FullyShardedDataParallel(model, device_id=device, use_orig_params=True)
else:
    mesh = distributed.device_mesh.init_device_mesh(device.type, (distributed.get_world_size(),))
    for part in (*model, model):
        fsdp.fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
begin = time.perf_counter()
for _ in range(int(sys.argv[2]) if len(sys.argv) > 2 else 10**6):
    x = torch.randn(width, width, device=device)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), x)
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f} after {time.perf_counter() - begin:.2f} s")
distributed.destroy_process_group()
