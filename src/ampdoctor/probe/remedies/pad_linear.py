from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from .. import private
from ..patching import Function, Patches
from ..tensors import HALF
from . import Remedy

ABOUT = {
    "title": "linear layers padded",
    "does": "Pads a large linear layer's sizes with zeros to a multiple of 64 on each call, and cuts the output "
    "back. Parameters and checkpoints keep their shapes.",
    "applies": "A layer's input or output size is not a multiple of 8.",
    "numbers": "The same products and sums, in another order.",
    "options": {},
}

_MULTIPLE = 64
# Below this many multiplications the two extra copies cost more than alignment saves.
_SMALLEST_PRODUCT = 1 << 26


class Implementation(Remedy):
    def activate(self, undo: Patches) -> None:
        undo.wrap(functional, "linear", _linear)


def _padding(size: int) -> int:
    return -size % _MULTIPLE if size % 8 else 0


def _linear(linear: Function, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    if weight.dim() != 2 or input.is_nested or (weight.shape[0] % 8 == 0 and weight.shape[1] % 8 == 0):
        return linear(input, weight, bias)
    outputs, inputs = weight.shape
    if input.numel() * outputs >= _SMALLEST_PRODUCT:
        dtype = private.autocast_dtype(weight.device.type)
        # Casting first halves what the padding has to copy.
        weight = weight.to(dtype) if dtype in HALF and weight.dtype == torch.float32 else weight
        weight = functional.pad(weight, (0, _padding(inputs), 0, _padding(outputs)))
        input = functional.pad(input, (0, _padding(inputs))) if _padding(inputs) else input
        bias = None if bias is None else functional.pad(bias, (0, _padding(outputs)))
    output = linear(input, weight, bias)
    # The script may call view() on the result.
    return output[..., :outputs].contiguous() if output.shape[-1] != outputs else output
