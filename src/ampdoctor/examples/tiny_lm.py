"""Trains a small language model under bf16 autocast. `ampdoctor demo` diagnoses it."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
vocabulary, width, tokens = (50257, 768, 8192) if device == "cuda" else (1001, 128, 128)

torch.set_float32_matmul_precision("high")
model = nn.Sequential(
    nn.Embedding(vocabulary, width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, vocabulary)
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(100_000):
    text = torch.randint(vocabulary, (tokens + 1,), device=device)
    with torch.autocast(device, torch.bfloat16):
        loss = nn.functional.cross_entropy(model(text[:-1]), text[1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
