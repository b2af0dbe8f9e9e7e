"""Compares the tokens of benchmarks/models/generate.py, as written and under its recipe.

python benchmarks/same_tokens.py RECIPE
"""

import ast
import sys

import torch
from rows import report
from shared import HERE

import ampdoctor

PROMPTS = 20
(recipe,), script, sys.argv = sys.argv[1:], {}, sys.argv[:1]
*set_up, _ = ast.parse((HERE / "models/generate.py").read_bytes()).body
exec(compile(ast.Module(set_up, []), "generate.py", "exec"), script)
prompts = torch.randint(1, 50000, (PROMPTS, 1, 32), device=script["device"])


def answers():
    return [script["model"].generate(each, min_new_tokens=64, max_new_tokens=64, pad_token_id=0) for each in prompts]


plain = answers()
ampdoctor.apply(recipe)
report({"Model": "generate", "Prompts": PROMPTS, "With the same tokens": sum(map(torch.equal, plain, answers()))})
