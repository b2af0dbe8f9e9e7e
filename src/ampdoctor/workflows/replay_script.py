"""The script that `repro` makes of a step which `watch` has saved."""

import subprocess
from pathlib import Path

from ampdoctor.errors import BadInput

_TIMEOUT_S = 300
_SCRIPT = '''\
"""Runs a saved step's operators on its saved weights and batch, up to the first result that is not finite."""

import torch

saved = torch.load({path!r}, weights_only=True)
tensors = {{}}


def device(name):
    return name if name != "cuda" or torch.cuda.is_available() else "cpu"


def value_of(given):
    if isinstance(given, list):
        return [value_of(each) for each in given]
    if not isinstance(given, dict):
        return given
    ((kind, name),) = given.items()
    if kind == "tensor" and name not in tensors:
        tensors[name] = saved["tensors"][name][0].to(device(saved["tensors"][name][1]))
    return tensors[name] if kind == "tensor" else torch.device(device(name)) if kind == "device" else vars(torch)[name]


def flat(value):
    return [value] if torch.is_tensor(value) else sum(map(flat, value), []) if isinstance(value, (list, tuple)) else []


for name, args, kwargs, numbers in saved["calls"]:
    space, operator, overload = name.split(".")
    if space != "aten" or operator == "from_file":
        raise SystemExit(f"{{name}} is not one of torch's own operators.")
    args, kwargs = value_of(args), {{key: value_of(value) for key, value in kwargs.items()}}
    results = flat(getattr(getattr(torch.ops.aten, operator), overload)(*args, **kwargs)) or flat(args[:1])
    tensors.update(zip(numbers, results))

for tensor in (each for each in flat(args) if each.numel() and each.is_floating_point()):
    print(f"input   {{tuple(tensor.shape)}} {{tensor.dtype}}, largest {{tensor.abs().max().item():g}}")
broken = sum(int((~result.isfinite()).sum()) for result in results)
print(f"{{name}} gives {{broken}} values that are not finite.")
'''


def replay_source(incident: Path) -> str:
    tensors = incident.absolute().with_suffix(".pt")
    if not tensors.is_file():
        raise BadInput(f"{tensors} is missing. Keep it beside {incident.name}: it holds the batch and the weights.")
    return _SCRIPT.format(path=str(tensors))


def try_replay(path: Path, python: str) -> str:
    try:
        result = subprocess.run(
            [python, path.absolute()], capture_output=True, text=True, timeout=_TIMEOUT_S, check=False
        )
    except subprocess.TimeoutExpired:
        return f"It did not end within {_TIMEOUT_S} s."
    if result.returncode:
        return f"It fails here: {result.stderr.strip().rpartition(chr(10))[2]}"
    return (
        f"{result.stdout}\n{'It does not reproduce here.' if ' gives 0 values' in result.stdout else 'It reproduces.'}"
    )
