"""Trains a deep Llama under `compile`, whole and by regions, each with an empty compiler cache.

python benchmarks/regional_compile.py [LAYERS]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from rows import report
from shared import AMPDOCTOR

FIRST_STEPS, STEPS = 6, 40


def train(layers):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    width, length = (1024, 1024) if device == "cuda" else (256, 128)
    sizes = {"vocab_size": 2048, "hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 8}
    torch.manual_seed(0)
    with torch.device(device):
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False)).train()
        tokens = torch.randint(2048, (4, length))
    optimizer, seconds = torch.optim.SGD(model.parameters(), lr=1e-2), []
    for _ in range(STEPS):
        began = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        last = loss.item()
        seconds.append(time.perf_counter() - began)
    steady_ms = 1000 * median(seconds[FIRST_STEPS:])
    print(json.dumps({"First steps, s": sum(seconds[:FIRST_STEPS]), "Step, ms": steady_ms, "Last loss": f"{last:.4f}"}))


def main(layers="24"):
    for name, regional in {"not compiled": None, "whole": "false", "by regions": "true"}.items():
        with tempfile.TemporaryDirectory() as folder:
            recipe = Path(folder, "recipe.toml")
            recipe.write_text(f'format = 1\nprecision = "as-written"\n[remedies.compile]\nregional = {regional}\n')
            runner = [*AMPDOCTOR, "apply", recipe] if regional else [sys.executable]
            env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
            printed = subprocess.check_output([*runner, __file__, "--train", layers], env=env)
        report({"Model": f"{layers} layers, {name}", **json.loads(printed.splitlines()[-1])})


if __name__ == "__main__":
    train(int(sys.argv[2])) if sys.argv[1:2] == ["--train"] else main(*sys.argv[1:])
