"""Trains one of the scripts in benchmarks/models with the setting that PyPI's pytorch-autotune finds for it.

python benchmarks/plain.py --line N benchmarks/with_autotune.py SCRIPT, where N is this file's last line.
"""

import ast
import sys
from pathlib import Path

import torch
from pytorch_autotune import autotune

script = {}
*set_up, _loop = ast.parse(Path(sys.argv[1]).read_bytes()).body
exec(compile(ast.Module(set_up, []), sys.argv[1], "exec"), script)
batch = (script["batch"],) if "batch" in script else (script["x"], script["y"])
example, loss = (batch[0], None) if "batch" in script else (batch, torch.nn.functional.cross_entropy)
tuned = autotune(script["model"], example, loss, lr=1e-4, device=script["device"], cache=False, verbose=False)
while True:
    tuned.step(*batch)
