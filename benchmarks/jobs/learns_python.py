"""Trains a language model on the bytes of Python's standard library: real text, which every machine has.

python benchmarks/jobs/learns_python.py benchmarks/models/gpt2.py [STEPS]
"""

import sys
import sysconfig
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from rivals import set_up

torch.manual_seed(0)
model, device, (batch,) = set_up(sys.argv[1])
rows, length = batch["input_ids"].shape
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=50)
sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
text = torch.frombuffer(bytearray().join(path.read_bytes() for path in sources), dtype=torch.uint8)
passages = text.to(device).long().unfold(0, length, 1)
order, total = torch.Generator(device).manual_seed(0), 0.0
for step in range(1, 1 + int(sys.argv[2] if sys.argv[2:] else 500)):
    tokens = passages[torch.randint(len(passages), (rows,), device=device, generator=order)]
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    warm_up.step()
    total += loss.detach()
    if step % 10 == 0:
        print(f"step {step}, train loss {total.item() / 10:.5f}")
        total = 0.0
