"""Trains BERT-base on 8 sequences of 128 tokens."""

import torch
from transformers import BertConfig, BertForSequenceClassification

device = "cuda" if torch.cuda.is_available() else "cpu"
with torch.device(device):
    model = BertForSequenceClassification(BertConfig()).train()
    batch = {"input_ids": torch.randint(30000, (8, 128)), "labels": torch.randint(2, (8,))}
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(10**7):
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    optimizer.step()  # plain.py's step
