"""Prints how far FP8 moves each layer's output and gradient. Its own process keeps torchao from transformers."""

import json
from functools import partial

import torch
from recipes import patched, twins
from torchao import float8

from ampdoctor.probe.torch.remedy import Obstacles
from ampdoctor.remedies.fp8_linear.torch import Implementation

emulated = float8.Float8LinearConfig(emulate=True)
float8.convert_to_float8_training = partial(float8.convert_to_float8_training, config=emulated)
Implementation.obstacles = lambda *_: Obstacles()


def job(width):
    layer = torch.nn.Linear(64, width)
    for _ in range(7):
        layer.zero_grad()
        output = layer(torch.randn(2, 32, 64))
        output.square().sum().backward()
    return torch.cat([output.detach().flatten(), layer.weight.grad.flatten()])


def difference(width):
    plain, rounded, said = twins(partial(job, width), "bf16", {"fp8-linear": {"smallest": 32}, "cuda-graphs": {}})
    return said or float((rounded - plain).norm() / plain.norm())


PATCHED = """\
import torch
model = torch.nn.Linear(64, width)
compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
with torch.autocast("cpu", torch.bfloat16):
    output = compiled(torch.randn(2, 32, 64))  # the step
output.float().square().sum().backward()
result = torch.cat([output.detach().flatten(), model.weight.grad.flatten()])
"""


def difference_of_patch(width):
    def result(remedies):
        torch.manual_seed(0)
        exec(patched(PATCHED, remedies), names := {"width": width})
        return names["result"]

    plain, rounded = result({}), result({"fp8-linear": {"smallest": 32}})
    return float((rounded - plain).norm() / plain.norm())


print(json.dumps([{width: measure(width) for width in (32, 16, 40)} for measure in (difference, difference_of_patch)]))
