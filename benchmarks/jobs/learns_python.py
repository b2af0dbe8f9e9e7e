"""Trains a small GPT-2 on the bytes of Python's standard library: real text, which every machine has."""

import sysconfig
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

device = "cuda" if torch.cuda.is_available() else "cpu"
layers, width, length = (6, 384, 128) if device == "cuda" else (2, 64, 16)
config = GPT2Config(vocab_size=256, n_layer=layers, n_embd=width, n_head=4, n_positions=length, use_cache=False)
model = GPT2LMHeadModel(config).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
text = torch.frombuffer(bytearray().join(path.read_bytes() for path in sources), dtype=torch.uint8)
passages = text.to(device).long().unfold(0, length, 1)
order = torch.Generator(device).manual_seed(0)
for _ in range(10**6):
    tokens = passages[torch.randint(len(passages), (32,), device=device, generator=order)]
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
