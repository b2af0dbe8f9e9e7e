"""Without a stride, the gradient of a depthwise convolution's input is a convolution with the flipped weights.

cuDNN's forward kernel for that can take half as long as its backward kernel.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

import torch

from ....probe.torch.tensors import HALF
from . import timing
from .nodes import arguments_of, learning_images, side

_CLEAR_GAIN = 1.3


def flip_for_gradient(node: torch.fx.Node) -> None:
    output = learning_images(node) if node.target is torch.conv2d else None
    if output is None or output.dtype not in HALF or not output.is_contiguous(memory_format=torch.channels_last):
        return
    given = arguments_of(node, "input weight bias stride padding dilation groups")
    input, weight = learning_images(given["input"]), learning_images(given["weight"])
    padding = side(given.get("padding", 0))
    if input is None or weight is None or padding is None or padding >= (side(weight.shape[2:]) or 0):
        return
    is_depthwise = 1 < given.get("groups", 1) == input.shape[1] == output.shape[1]
    is_dense = side(given.get("stride", 1)) == side(given.get("dilation", 1)) == 1
    shapes = output.shape, input.shape, weight.shape
    if is_depthwise and is_dense and _is_flipping_faster(shapes, padding, output.dtype, output.device):
        import_module("torch._inductor.inductor_prims")  # it defines an operator for the backward pass
        node.target = _convolved
        node.args, node.kwargs = (given["input"], given["weight"], given.get("bias"), padding, output.dtype), {}


@cache
def _is_flipping_faster(shapes: tuple[torch.Size, ...], padding: int, dtype: Any, device: Any) -> bool:
    def usual(gradient: torch.Tensor, input: torch.Tensor, weight: torch.Tensor) -> None:
        _gradients(gradient, input, weight, padding, [True, False, False])

    def flipped(gradient: torch.Tensor, _: torch.Tensor, weight: torch.Tensor) -> None:
        _spread(gradient, weight, padding)

    return timing.gain(usual, flipped, shapes, dtype, device) > _CLEAR_GAIN


def _convolved(input: torch.Tensor, weight: torch.Tensor, bias: Any, padding: int, dtype: torch.dtype) -> Any:
    output = _Convolve.apply(input.to(dtype), weight.to(dtype), padding)  # type: ignore[no-untyped-call]
    return output if bias is None else output + bias.to(dtype).view(-1, 1, 1)


def _gradients(gradient: torch.Tensor, input: torch.Tensor, weight: torch.Tensor, padding: int, wanted: Any) -> Any:
    geometry = [1, 1], [padding, padding], [1, 1], False, [0, 0], len(weight)
    return torch.ops.aten.convolution_backward(gradient, input, weight, None, *geometry, wanted)


def _spread(gradient: torch.Tensor, flipped: torch.Tensor, padding: int) -> torch.Tensor:
    return torch.conv2d(gradient, flipped, None, 1, flipped.shape[2] - 1 - padding, 1, len(flipped))


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: torch.Tensor, weight: torch.Tensor, padding: int) -> Any:
        context.save_for_backward(input, weight)
        context.padding = padding
        return torch.conv2d(input, weight, None, 1, padding, 1, len(weight))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        (input, weight), (_, channels, rows, columns) = context.saved_tensors, gradient.shape
        # The compiler drops a call of `contiguous`, and each of the two kernels would then make its own copy.
        strides = [rows * columns * channels, 1, columns * channels, channels]
        gradient = torch.ops.prims.inductor_force_stride_order(gradient, strides)
        for_weight = _gradients(gradient, input, weight, context.padding, [False, True, False])[1]
        with torch.autocast(gradient.device.type, enabled=False):
            return _spread(gradient, weight.flip(2, 3), context.padding), for_weight, None
