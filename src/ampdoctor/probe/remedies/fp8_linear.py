from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from .. import private
from ..patching import Function, Patches
from . import Remedy

ABOUT = {
    "title": "FP8 linear layers",
    "does": "Runs large linear layers through torchao's FP8 matmul with dynamic scaling. Weights stay as they are.",
    "applies": "torchao is installed, the GPU has compute capability 8.9 or more, and the model is compiled.",
    "numbers": "Inputs, weights and gradients are rounded to 2 or 3 mantissa bits inside those layers.",
    "options": {},
    "mantissa_bits": 3,
}

# Below this width, finding the scales costs more than the matmul saves.
_SMALLEST_WIDTH = 2048


class Implementation(Remedy):
    def activate(self, undo: Patches) -> None:
        if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9):
            self.problem = "this device has no FP8"
            return
        try:
            from torchao.float8 import Float8LinearConfig
            from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args
        except ImportError:
            self.problem = "torchao is not installed"
            return
        self._matmul = matmul_with_hp_or_float8_args
        template = Float8Linear(16, 16, bias=False, device="meta", config=Float8LinearConfig())
        self._configuration = (template.linear_mm_config, template.config)
        undo.wrap(functional, "linear", self._linear)

    def _linear(self, linear: Function, input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Any:
        sizes = (*weight.shape, input.numel() // input.shape[-1])
        if weight.dim() != 2 or min(weight.shape) < _SMALLEST_WIDTH or any(size % 16 for size in sizes):
            return linear(input, weight, bias)
        input = input.to(private.autocast_dtype("cuda") or input.dtype)
        output = self._matmul.apply(input, weight.t(), *self._configuration)
        return output if bias is None else output + bias.to(output.dtype)
