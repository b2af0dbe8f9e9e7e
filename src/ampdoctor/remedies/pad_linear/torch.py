from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ...probe.core.patching import Function
from ...probe.torch import compat
from ...probe.torch.operators import Replacement
from ...probe.torch.remedy import Remedy
from ...probe.torch.tensors import HALF, is_plain
from ..spec import NoOptions
from .spec import SMALLEST_PRODUCT, padding


class Implementation(Remedy[NoOptions]):
    def replacements(self) -> list[Replacement]:
        return [Replacement(functional, "linear", _linear)]


def _linear(linear: Function, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    if weight.dim() != 2 or not (is_plain(input) and is_plain(weight)):
        return linear(input, weight, bias)
    outputs, inputs = weight.shape
    is_aligned = outputs % 8 == 0 and inputs % 8 == 0
    if is_aligned or input.numel() * outputs < SMALLEST_PRODUCT or (bias is not None and bias.shape != (outputs,)):
        return linear(input, weight, bias)
    dtype = compat.autocast_dtype(weight.device.type)
    # Casting first halves what the padding has to copy.
    weight = weight.to(dtype) if dtype in HALF and weight.dtype == torch.float32 else weight
    weight = functional.pad(weight, (0, padding(inputs), 0, padding(outputs)))
    input = functional.pad(input, (0, padding(inputs))) if padding(inputs) else input
    output = linear(input, weight, None if bias is None else functional.pad(bias, (0, padding(outputs))))
    # The script may call view() on the result.
    return output[..., :outputs].contiguous() if padding(outputs) else output
