"""Fine-tunes LoRA adapters on a bf16 Llama of 16 layers with the Trainer. Its argument names a rival."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainerCallback, TrainingArguments

device, rival = "cuda" if torch.cuda.is_available() else "cpu", "".join(sys.argv[1:])
layers, width, words, length = (16, 2048, 32000, 512) if device == "cuda" else (2, 64, 512, 32)
config = LlamaConfig(
    vocab_size=words, hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers, use_cache=False
)
with torch.device(device):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model = get_peft_model(model, LoraConfig("CAUSAL_LM", r=16, target_modules="all-linear"))
data = [{"input_ids": text, "labels": text} for text in torch.randint(words, (4096, length))]


class Steps(TrainerCallback):
    def on_step_begin(self, *_, **__):
        pass  # plain.py's step


arguments = TrainingArguments(
    "trained",
    bf16=True,
    use_cpu=device == "cpu",
    per_device_train_batch_size=4,
    max_steps=10**5,
    save_strategy="no",
    disable_tqdm=True,
    use_liger_kernel=rival == "liger",
    torch_compile_mode=rival if rival in ("reduce-overhead", "max-autotune") else None,
)
if rival == "max-autotune":  # it fails on the way in which the Trainer turns TF32 on
    torch.set_float32_matmul_precision("high")
Trainer(model, arguments, train_dataset=data, callbacks=[Steps]).train()
