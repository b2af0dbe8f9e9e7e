"""Compares the tokens and the times of benchmarks/models/generate.py, as written and under its recipe's remedies.

python benchmarks/same_tokens.py RECIPE
"""

import sys
import tempfile
import time
from pathlib import Path

import msgspec
import torch
from rivals import run_up_to_loop
from rows import report
from shared import HERE

import ampdoctor

PROMPTS, WARM_UP = 20, 3
recipe = msgspec.toml.decode(Path(sys.argv.pop()).read_bytes())  # the script would take it for a rival's name
script = run_up_to_loop(HERE / "models/generate.py")
prompts = torch.randint(1, 50000, (PROMPTS, 1, 32), device=script["device"])


def timed_answers():
    def answer(prompt):
        return script["model"].generate(prompt, min_new_tokens=64, max_new_tokens=64, pad_token_id=0).tolist()

    answers = list(map(answer, prompts[:WARM_UP]))
    began = time.perf_counter()
    answers += map(answer, prompts[WARM_UP:])
    return answers, time.perf_counter() - began


plain, plain_s = timed_answers()
with tempfile.NamedTemporaryFile(suffix=".toml") as in_fp32:
    Path(in_fp32.name).write_bytes(msgspec.toml.encode(recipe | {"precision": "as-written"}))
    ampdoctor.apply(in_fp32.name)
fast, fast_s = timed_answers()
same = sum(ours == theirs for ours, theirs in zip(plain, fast, strict=True))
report({"Model": "generate", "Prompts": PROMPTS, "With the same tokens": same, "Gain": f"{plain_s / fast_s:.2f}x"})
