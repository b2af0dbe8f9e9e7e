"""Trains a small BERT with the Hugging Face Trainer to tell which tokens a text mostly holds."""

import sys

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

set_seed(0)
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10**5
config = BertConfig(vocab_size=1024, hidden_size=256, num_hidden_layers=6, num_attention_heads=4, intermediate_size=1024)
data = [{"input_ids": ids, "labels": (ids < 512).sum().gt(32).long()} for ids in torch.randint(1024, (8192, 64))]
arguments = TrainingArguments(
    "trained",
    bf16=True,
    use_cpu=not torch.cuda.is_available(),
    per_device_train_batch_size=32,
    max_steps=steps,
    logging_steps=10,
    save_steps=10**4,
    disable_tqdm=True,
)
result = Trainer(BertForSequenceClassification(config), arguments, train_dataset=data).train()
print(f"{result.metrics['train_runtime']:.2f} s, loss {result.training_loss:.4f}")
