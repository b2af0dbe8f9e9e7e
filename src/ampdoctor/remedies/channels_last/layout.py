"""A tensor that we put in channels-last layout, and that goes back before anything could tell."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ...probe.core.patching import Function
from ...probe.torch.tensors import ORDINARY, tensors_in, those_of_class

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}

# Operators that make no view, draw no random numbers, and give the same values in any layout.
_ANY_LAYOUT = (
    *("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d", "batch_norm", "group_norm", "interpolate", "pad"),
    *("max_pool2d", "max_pool3d", "avg_pool2d", "avg_pool3d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"),
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "gelu", "silu", "mish", "hardswish", "hardsigmoid"),
    *("hardtanh", "sigmoid", "tanh", "softplus", "neg", "abs", "square", "sqrt", "rsqrt", "pow", "exp", "clamp"),
    *("add", "sub", "mul", "div", "mean", "sum", "cat", "concat", "float", "half", "bfloat16", "type_as"),
    *("__add__", "__radd__", "__iadd__", "__sub__", "__rsub__", "__isub__", "__mul__", "__rmul__", "__imul__"),
    *("__truediv__", "__itruediv__", "__len__", "size", "dim", "numel", "is_floating_point"),
)
_OPERATORS = {
    getattr(owner, name + suffix, None)
    for owner in (torch, torch.Tensor, functional)
    for name in _ANY_LAYOUT
    for suffix in ("", "_")
} - {None}
_PROPERTIES = {getattr(torch.Tensor, name) for name in ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda")}
_RESHAPES = ("view", "view_as", "as_strided")
_no_dispatch: Any = getattr(torch._C, "DisableTorchFunctionSubclass", None)


class Rearranged(torch.Tensor):
    """It has no views, so its layout can change in place."""

    met_view = False  # some code has called a method that would have failed in this layout

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _no_dispatch():
            if getattr(func, "__self__", None) in _PROPERTIES:
                return func(*args)
            tensors = tensors_in((args, kwargs))
            if func in _OPERATORS and "out" not in kwargs and all(map(_is_simple, tensors)):
                result = func(*args, **kwargs)
                return result if any(result is tensor for tensor in tensors) else _marked_result(result)
        Rearranged.met_view = Rearranged.met_view or getattr(func, "__name__", "") in _RESHAPES
        for tensor in those_of_class(Rearranged, tensors, func):
            settled(tensor)
        return func(*args, **kwargs)


ORDINARY.add(Rearranged)


def settled(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is Rearranged:
        tensor.__class__ = torch.Tensor  # type: ignore[assignment]
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.data.contiguous()
    return tensor


def marked(tensor: torch.Tensor) -> torch.Tensor:
    """For a new tensor, which without the remedy would be contiguous."""
    if type(tensor) is not torch.Tensor or tensor.is_contiguous():
        return tensor
    if tensor._base is not None or tensor.dim() not in FORMATS:
        return tensor.contiguous()
    tensor.__class__ = Rearranged
    return tensor


def _marked_result(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return marked(result)
    return tuple(map(_marked_result, result)) if type(result) is tuple else result


def _is_simple(tensor: torch.Tensor) -> bool:
    """With an operand in a layout of the script's own, the result would have followed that."""
    return type(tensor) is Rearranged or (type(tensor) in ORDINARY and not tensor.is_sparse and tensor.is_contiguous())
