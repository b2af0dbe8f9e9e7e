"""Compares the tokens of benchmarks/models/generate.py, as written and under its recipe.

python benchmarks/same_tokens.py RECIPE
"""

import sys

import torch
from rivals import run_up_to_loop
from rows import report
from shared import HERE

import ampdoctor

PROMPTS = 20
recipe = sys.argv.pop()  # the script would take it for a rival's name
script = run_up_to_loop(HERE / "models/generate.py")
prompts = torch.randint(1, 50000, (PROMPTS, 1, 32), device=script["device"])


def answers():
    return [script["model"].generate(each, min_new_tokens=64, max_new_tokens=64, pad_token_id=0) for each in prompts]


plain = answers()
ampdoctor.apply(recipe)
report({"Model": "generate", "Prompts": PROMPTS, "With the same tokens": sum(map(torch.equal, plain, answers()))})
