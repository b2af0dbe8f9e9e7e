"""Other forms of the operators with which most image models begin. They give the same, and compile to faster code."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ...probe.core.patching import Function
from ...probe.torch import compat
from ...probe.torch.operators import Operators, Replacement
from ...probe.torch.tensors import HALF

DEVICES = ("cuda",)
# Tensor Cores take channels in eights, so a picture's three leave most of their work to zeros.
_MOST_CHANNELS, _CHANNEL_MULTIPLE = 4, 8
_LONGEST_ROWS = 2**15  # the pixels in the rows of one window must differ in the low 16 bits of their positions


def rewritten(graph: torch.fx.GraphModule) -> torch.fx.GraphModule:
    rewrites = [Replacement(functional, "conv2d", _folded_conv2d), Replacement(functional, "max_pool2d", _max_pool2d)]
    return Operators(rewrites).in_graph(graph)


def _side(size: Any) -> int | None:
    """Of a square."""
    sides = tuple(size) if isinstance(size, (tuple, list)) else (size,)
    return sides[0] if sides and isinstance(sides[0], int) and sides[0] == sides[-1] else None


def _are_pictures(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 4 and tensor.device.type in DEVICES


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
    step, margin = _side(stride) or 1, _side(padding)
    dtype = compat.autocast_dtype(input.device.type) if input.dtype is not torch.float64 else None
    is_usual = _are_pictures(input) and groups == 1 and _side(dilation) == 1 and (dtype or input.dtype) in HALF
    if not is_usual or margin is None or input.shape[1] > _MOST_CHANNELS or not 1 < step <= min(weight.shape[2:]):
        return convolve(input, weight, bias, stride, padding, dilation, groups)
    kernel = [-(-size // step) for size in weight.shape[2:]]
    outputs = [(size + 2 * margin - reach) // step + 1 for size, reach in zip(input.shape[2:], weight.shape[2:])]
    squares = [count + reach - 1 for count, reach in zip(outputs, kernel)]
    return convolve(_folded(input, step, margin, *squares), _folded(weight, step, 0, *kernel), bias)


def _folded(tensor: torch.Tensor, step: int, margin: int, rows: int, columns: int) -> torch.Tensor:
    count, channels, height, width = tensor.shape
    tensor = functional.pad(tensor, (margin, columns * step - width - margin, margin, rows * step - height - margin))
    tensor = tensor.reshape(count, channels, rows, step, columns, step).permute(0, 1, 3, 5, 2, 4).flatten(1, 3)
    return functional.pad(tensor, (0, 0, 0, 0, 0, -tensor.shape[1] % _CHANNEL_MULTIPLE))


def _max_pool2d(
    pool: Function,
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    size, step, margin = _side(kernel_size), _side(stride), _side(padding)
    is_usual = _are_pictures(input) and _side(dilation) == 1 and not (ceil_mode or return_indices)
    overlaps = size and step and margin is not None and step < size <= 2 * step
    if is_usual and overlaps and input.requires_grad and 2 * (size or 0) * input.shape[3] < _LONGEST_ROWS:
        return _OverlappingPool.apply(input, size, step, margin)  # type: ignore[no-untyped-call]
    return pool(input, kernel_size, stride, padding, dilation, ceil_mode=ceil_mode, return_indices=return_indices)


class _OverlappingPool(torch.autograd.Function):
    """The compiler's own backward pass spends its time on 64-bit arithmetic for the bounds of each window."""

    @staticmethod
    def forward(context: Any, input: torch.Tensor, size: int, step: int, margin: int) -> Any:
        output, positions = torch.ops.aten.max_pool2d_with_indices(input, [size] * 2, [step] * 2, [margin] * 2)
        context.save_for_backward(positions.to(torch.int16))
        context.sizes = *input.shape[2:], step, margin
        return output

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        height, width, step, margin = context.sizes
        rows, columns = ((size - 1 + margin) // step + 2 for size in (height, width))

        def of_each_window(pooled: torch.Tensor) -> list[torch.Tensor]:
            """For the four that may hold a pixel. The channels come last, as the compiler has them."""
            edges = 0, 0, 1, columns - 1 - pooled.shape[3], 1, rows - 1 - pooled.shape[2]
            padded = functional.pad(pooled.permute(0, 2, 3, 1), edges)
            spread = padded[:, :, None, :, None].expand(-1, -1, step, -1, step, -1).flatten(3, 4).flatten(1, 2)
            starts = (margin, margin + step)
            return [spread[:, top : top + height, left : left + width] for top in starts for left in starts]

        own = torch.arange(height * width, device=gradient.device).view(height, width, 1).to(torch.int16)
        windows = zip(of_each_window(context.saved_tensors[0]), of_each_window(gradient))
        shares = [torch.where(position == own, share, 0) for position, share in windows]
        return (shares[0] + shares[1] + shares[2] + shares[3]).permute(0, 3, 1, 2), None, None, None
