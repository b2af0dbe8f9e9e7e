"""Trains a small BERT with the Hugging Face Trainer to tell two topics apart."""

import sys

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

set_seed(0)
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10**5
config = BertConfig(
    vocab_size=1024, hidden_size=256, num_hidden_layers=6, num_attention_heads=4, intermediate_size=1024
)
topics = torch.randint(2, (8192,))
texts, mislabelled = torch.randint(896, (8192, 64)) + 128 * topics[:, None], torch.rand(8192) < 0.1
data = [{"input_ids": text, "labels": label} for text, label in zip(texts, topics ^ mislabelled, strict=True)]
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
