"""For some sizes cuDNN's strided depthwise kernels are so slow that it pays to compute every pixel, and drop some."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch

from ....probe.core.patching import Function
from . import timing
from .nodes import arguments_of, learning_images, side

_CLEAR_GAIN = 1.5


def choose_stride(node: torch.fx.Node) -> None:
    output = learning_images(node) if node.target is torch.conv2d else None
    given = arguments_of(node, "input weight bias stride padding dilation groups")
    if output is None or side(given.get("stride")) != 2 or side(given.get("dilation", 1)) != 1:
        return
    input, weight, padding = learning_images(given["input"]), learning_images(given["weight"]), given.get("padding", 0)
    if input is None or weight is None or side(padding) is None or not 1 < given.get("groups", 1) == output.shape[1]:
        return
    if _is_stride_slower(input.shape, weight.shape, side(padding), output.dtype, output.device):
        node.target = _without_stride
        node.args, node.kwargs = (given["input"], given["weight"], given.get("bias"), padding), {}


def _with_stride(input: torch.Tensor, weight: torch.Tensor, bias: Any, padding: Any) -> torch.Tensor:
    return torch.conv2d(input, weight, bias, 2, padding, 1, len(weight))


def _without_stride(input: torch.Tensor, weight: torch.Tensor, bias: Any, padding: Any) -> torch.Tensor:
    return torch.conv2d(input, weight, bias, 1, padding, 1, len(weight))[:, :, ::2, ::2].clone()


@cache
def _is_stride_slower(input: torch.Size, weight: torch.Size, padding: int, dtype: Any, device: Any) -> bool:
    def both_passes(form: Function, *tensors: torch.Tensor) -> None:
        output = form(*tensors, None, padding)
        torch.autograd.grad(output, tensors, output)

    strided, whole = partial(both_passes, _with_stride), partial(both_passes, _without_stride)
    return timing.gain(strided, whole, (input, weight), dtype, device) > _CLEAR_GAIN
