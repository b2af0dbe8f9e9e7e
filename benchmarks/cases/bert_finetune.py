"""Fine-tunes BERT-base on short sentences in bf16."""

import torch
from transformers import BertConfig, BertForSequenceClassification

with torch.device("cuda"):
    model = BertForSequenceClassification(BertConfig()).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
for _ in range(3000):
    ids = torch.randint(0, 30000, (8, 128), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(input_ids=ids, labels=ids[:, 0] % 2).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
