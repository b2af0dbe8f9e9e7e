"""Trains two Llama layers of width 4096 on 4 sequences of 2048 tokens. Without a GPU, everything is far smaller."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

device = "cuda" if torch.cuda.is_available() else "cpu"
width, inner, words, length = (4096, 11008, 32000, 2048) if device == "cuda" else (64, 176, 2000, 32)
config = LlamaConfig(vocab_size=words, hidden_size=width, intermediate_size=inner, num_hidden_layers=2, use_cache=False)
with torch.device(device):
    model = LlamaForCausalLM(config).train()
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(words, (4, length)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(10**7):
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    optimizer.step()  # plain.py's step
