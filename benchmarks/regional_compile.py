"""Trains a deep Llama under `compile`, whole and by regions, each with an empty compiler cache.

python benchmarks/regional_compile.py [LAYERS]
"""

import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from subprocess import PIPE, Popen

from rows import report
from shared import AMPDOCTOR

FIRST_STEPS, ROUNDS, STEPS_A_TURN = 6, 15, 3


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
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    for line in sys.stdin:
        began = time.perf_counter()
        for _ in range(int(line)):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
        print(loss.item(), time.perf_counter() - began, flush=True)


def start(folder, regional, layers):
    folder.mkdir()
    recipe = folder / "recipe.toml"
    recipe.write_text(f'format = 1\nprecision = "as-written"\n[remedies.compile]\nregional = {regional}\n')
    runner = [*AMPDOCTOR, "apply", recipe] if regional else [sys.executable]
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": str(folder)}
    return Popen([*runner, __file__, "--train", layers], env=env, stdin=PIPE, stdout=PIPE, text=True)


def take_steps(job, steps):
    """Gives the last loss, and the seconds."""
    print(steps, file=job.stdin, flush=True)
    return list(map(float, job.stdout.readline().split()))


def main(layers="24"):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        jobs, first_s = {}, {}
        for name, regional in {"not compiled": None, "whole": "false", "by regions": "true"}.items():
            jobs[name] = running.enter_context(start(Path(folder, str(regional)), regional, layers))
            first_s[name] = take_steps(jobs[name], FIRST_STEPS)[1]
        rounds = [{name: take_steps(job, STEPS_A_TURN) for name, job in jobs.items()} for _ in range(ROUNDS)]
    for name in jobs:
        step_ms = 1000 * median(each[name][1] for each in rounds) / STEPS_A_TURN
        measured = {"First steps, s": first_s[name], "Step, ms": step_ms, "Last loss": f"{rounds[-1][name][0]:.4f}"}
        report({"Model": f"{layers} layers, {name}", **measured})


if __name__ == "__main__":
    train(int(sys.argv[2])) if sys.argv[1:2] == ["--train"] else main(*sys.argv[1:])
