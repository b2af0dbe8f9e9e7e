"""Fine-tunes a small BERT with the Hugging Face Trainer."""

import sys

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10**5
config = BertConfig(vocab_size=1024, hidden_size=128, num_hidden_layers=4, num_attention_heads=4, intermediate_size=512)
data = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(1024, (4096, 32))]
arguments = TrainingArguments(
    "trained", bf16=True, use_cpu=not torch.cuda.is_available(), max_steps=steps, save_steps=10**4, disable_tqdm=True
)
result = Trainer(BertForSequenceClassification(config), arguments, train_dataset=data).train()
print(f"{result.metrics['train_runtime']:.2f} s, loss {result.training_loss:.4f}")
