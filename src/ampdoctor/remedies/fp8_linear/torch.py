from __future__ import annotations

from importlib.util import find_spec
from typing import Any

import torch
from torch.nn import functional

from ...probe.core.patching import Function, Patches
from ...probe.torch import compat
from ...probe.torch.job import Job
from ...probe.torch.operators import Replacement
from ...probe.torch.remedy import Obstacles, Remedy
from ...probe.torch.tensors import HALF
from .spec import Options


class Implementation(Remedy[Options]):
    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        if job.device != "cuda" or torch.cuda.get_device_capability(job.device_index) < (8, 9):
            return Obstacles("this device has no FP8")
        return Obstacles(None if find_spec("torchao") else "torchao is not installed")

    def set_up(self) -> None:
        self._layer: Any = None  # it is lent the weight of each call

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        if reason := self.obstacles(self.job).remedy:
            return self.step_aside(reason)
        if self._layer is None:
            from torchao.float8 import convert_to_float8_training

            self._layer = convert_to_float8_training(torch.nn.Linear(16, 16, bias=False, device="meta"))

    def replacements(self) -> list[Replacement]:
        return [Replacement(functional, "linear", self._linear)]

    def _linear(self, linear: Function, input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Any:
        dtype = compat.autocast_dtype(input.device.type) or input.dtype
        if weight.dim() != 2 or input.is_nested or dtype not in HALF or input.device.type != self.job.device:
            return linear(input, weight, bias)
        sizes = (*weight.shape, input.numel() // max(1, input.shape[-1]))
        if any(size % 16 or size < self.options.smallest for size in sizes):
            return linear(input, weight, bias)
        output = torch.func.functional_call(self._layer, {"weight": weight}, (input.to(dtype),))
        return output if bias is None else output + bias.to(output.dtype)
