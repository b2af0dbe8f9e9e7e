"""Trains a small GPT-2 to repeat the first half of each sequence: data that a model really learns."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

device = "cuda" if torch.cuda.is_available() else "cpu"
layers, width, length = (6, 384, 64) if device == "cuda" else (2, 64, 8)
config = GPT2Config(vocab_size=128, n_layer=layers, n_embd=width, n_head=4, n_positions=2 * length, use_cache=False)
model = GPT2LMHeadModel(config).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
data = torch.Generator(device).manual_seed(0)
for _ in range(10**6):
    tokens = torch.randint(128, (32, length), device=device, generator=data).repeat(1, 2)
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
