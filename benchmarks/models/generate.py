"""Completes one prompt at a time with GPT-2 in fp32, by 64 tokens. Its argument names a rival."""

import sys

import torch
from transformers import CompileConfig, GPT2Config, GPT2LMHeadModel

device = "cuda" if torch.cuda.is_available() else "cpu"
with torch.device(device):
    model = GPT2LMHeadModel(GPT2Config(n_layer=12 if device == "cuda" else 1)).eval()
options = {"cache_implementation": "static", "compile_config": CompileConfig(mode=sys.argv[1])} if sys.argv[1:] else {}
for _ in range(10**6):
    prompt = torch.randint(1, 50000, (1, 32), device=device)
    model.generate(prompt, min_new_tokens=64, max_new_tokens=64, pad_token_id=0, **options)  # plain.py's step
