"""Trains one of the scripts in benchmarks/models with the setting that PyPI's pytorch-autotune finds for it.

    python benchmarks/with_autotune.py SCRIPT BUDGET [--search]

With --search it stops once the setting is in PYTORCH_AUTOTUNE_CACHE. plain.py times it by this file's last line.
"""

import ast
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from pytorch_autotune import autotune, tuner

from ampdoctor.process.device_lock import DeviceLock


def time_in_turn(step, device, time_step=tuner._time_step_fn):
    """As `tune` does, it compiles beside other runs, is timed alone, and does not pay for the wait."""
    step()
    with turns.take():
        return time_step(step, device)


turns = DeviceLock()
tuner._time_step_fn, tuner.time = time_in_turn, SimpleNamespace(time=lambda: time.time() - turns.waited_s)
script = {}
*set_up, _loop = ast.parse(Path(sys.argv[1]).read_bytes()).body
exec(compile(ast.Module(set_up, []), sys.argv[1], "exec"), script)
batch = (script["batch"],) if "batch" in script else (script["x"], script["y"])
example, loss = (batch[0], None) if "batch" in script else (batch, torch.nn.functional.cross_entropy)
tuned = autotune(script["model"], example, loss, lr=1e-4, budget=int(sys.argv[2]), device=script["device"])
while "--search" not in sys.argv:
    tuned.step(*batch)
