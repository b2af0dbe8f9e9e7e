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
from ..spec import NoOptions

# Below this width, finding the scales costs more than the matmul saves.
_SMALLEST_WIDTH = 2048


class Implementation(Remedy[NoOptions]):
    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        if job.device != "cuda" or torch.cuda.get_device_capability() < (8, 9):
            return Obstacles("this device has no FP8")
        return Obstacles(None if find_spec("torchao") else "torchao is not installed")

    def set_up(self) -> None:
        self._matmul: Any = None

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        if reason := self.obstacles(self.job).remedy:
            return self.step_aside(reason)
        from torchao.float8 import Float8LinearConfig
        from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

        template = Float8Linear(16, 16, bias=False, device="meta", config=Float8LinearConfig())
        self._matmul, self._configuration = matmul_with_hp_or_float8_args, (template.linear_mm_config, template.config)

    def replacements(self) -> list[Replacement]:
        return [Replacement(functional, "linear", self._linear)]

    def _linear(self, linear: Function, input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Any:
        dtype = compat.autocast_dtype("cuda") or input.dtype
        is_wide = weight.dim() == 2 and min(weight.shape) >= _SMALLEST_WIDTH and not input.is_nested
        if (
            not is_wide
            or dtype not in HALF
            or any(size % 16 for size in (*weight.shape, input.numel() // input.shape[-1]))
        ):
            return linear(input, weight, bias)
        output = self._matmul.apply(input.to(dtype), weight.t(), *self._configuration)
        return output if bias is None else output + bias.to(output.dtype)
