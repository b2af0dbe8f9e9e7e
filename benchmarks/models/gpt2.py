"""Trains GPT-2 on 8 sequences of 1024 tokens."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

device = "cuda" if torch.cuda.is_available() else "cpu"
with torch.device(device):
    model = GPT2LMHeadModel(GPT2Config(use_cache=False)).train()
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(50257, (8, 1024)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(10**7):
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    optimizer.step()  # plain.py's step
