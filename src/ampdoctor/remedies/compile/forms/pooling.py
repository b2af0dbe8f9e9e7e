"""The backward pass of max pooling with a stride of 2, by the four kinds of pixel.

The compiler's own works out for each pixel which windows hold it. Among even or odd rows and columns, that is constant.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from .nodes import arguments_of, learning_images, side

# Below it, one more kernel costs more than it saves.
FEWEST_VALUES = 2**23
# Positions are kept by their last 16 bits, which must differ within a window.
_WIDEST = 2**13


def pool_by_phases(node: torch.fx.Node) -> None:
    output = learning_images(node) if node.target is functional.max_pool2d else None
    given = arguments_of(node, "input kernel_size stride padding dilation ceil_mode")
    input = None if output is None else learning_images(given["input"])
    if output is None or input is None or input.numel() < FEWEST_VALUES or input.shape[3] > _WIDEST:
        return
    window = [side(given.get(name, default)) for name, default in (("kernel_size", 0), ("stride", 0), ("padding", 0))]
    is_halved = input.shape[2:] == (2 * output.shape[2], 2 * output.shape[3])
    if window == [3, 2, 1] and side(given.get("dilation", 1)) == 1 and is_halved:
        node.target, node.args, node.kwargs = _pooled, (given["input"],), {}


def _pooled(input: torch.Tensor) -> Any:
    return _Pool.apply(input)  # type: ignore[no-untyped-call]


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: torch.Tensor) -> Any:
        output, positions = torch.ops.aten.max_pool2d_with_indices(input, [3, 3], [2, 2], [1, 1])
        context.save_for_backward(positions.to(torch.int16))
        return output

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        count, channels, rows, columns = gradient.shape
        given, chosen = (
            functional.pad(x, (0, 1, 0, 1)).permute(0, 2, 3, 1) for x in (gradient, *context.saved_tensors)
        )
        own = torch.arange(4 * rows * columns, device=gradient.device).view(rows, 2, columns, 2, 1).to(torch.int16)

        def phase(odd_row: int, odd_column: int) -> Any:
            """An odd row or column also lies in the next window."""
            windows = [(y, x) for y in range(odd_row + 1) for x in range(odd_column + 1)]
            parts = [(slice(None), slice(y, y + rows), slice(x, x + columns)) for y, x in windows]
            return sum(torch.where(chosen[part] == own[:, odd_row, :, odd_column], given[part], 0) for part in parts)

        woven = torch.stack([torch.cat([phase(odd_row, 0), phase(odd_row, 1)], 3) for odd_row in (0, 1)], 2)
        return woven.view(count, 2 * rows, 2 * columns, channels).permute(0, 3, 1, 2)
