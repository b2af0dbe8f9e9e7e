"""Folds the stride of a convolution over a picture into its channels. The compiler fuses that with the casts."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ....probe.core.patching import Function
from ....probe.torch import compat
from ....probe.torch.operators import Operators, Replacement
from ....probe.torch.tensors import HALF
from . import nodes
from .nodes import side

# Tensor Cores take channels in eights, so a picture's three leave most of their work to zeros.
_MOST_CHANNELS, _CHANNEL_MULTIPLE = 4, 8


def with_folded_strides(graph: torch.fx.GraphModule) -> torch.fx.GraphModule:
    return Operators([Replacement(functional, "conv2d", _folded_conv2d)]).in_graph(graph)


def _are_half_pictures(tensor: torch.Tensor) -> bool:
    if tensor.dim() != 4 or tensor.device.type not in nodes.DEVICES or tensor.shape[1] > _MOST_CHANNELS:
        return False
    return (compat.autocast_dtype(tensor.device.type) or tensor.dtype) in HALF


def _folded_conv2d(
    convolve: Function,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """With each square of `stride` pixels moved into the channels, the convolution has many channels and no stride."""
    step, margin = side(stride) or 1, side(padding)
    is_usual = _are_half_pictures(input) and groups == 1 and side(dilation) == 1
    if not is_usual or margin is None or not 1 < step <= min(weight.shape[2:]):
        return convolve(input, weight, bias, stride, padding, dilation, groups)
    kernel = [-(-size // step) for size in weight.shape[2:]]
    outputs = [(size + 2 * margin - reach) // step + 1 for size, reach in zip(input.shape[2:], weight.shape[2:])]
    squares = [count + reach - 1 for count, reach in zip(outputs, kernel)]
    output = convolve(_folded(input, step, margin, *squares), _folded(weight, step, 0, *kernel), bias)
    is_channels_last = any(each.stride(1) == 1 and not each.is_contiguous() for each in (input, weight))
    return output.contiguous(memory_format=torch.channels_last if is_channels_last else torch.contiguous_format)


def _folded(tensor: torch.Tensor, step: int, margin: int, rows: int, columns: int) -> torch.Tensor:
    count, channels, height, width = tensor.shape
    tensor = functional.pad(tensor, (margin, columns * step - width - margin, margin, rows * step - height - margin))
    tensor = tensor.reshape(count, channels, rows, step, columns, step).permute(0, 1, 3, 5, 2, 4).flatten(1, 3)
    return functional.pad(tensor, (0, 0, 0, 0, 0, -tensor.shape[1] % _CHANNEL_MULTIPLE))
