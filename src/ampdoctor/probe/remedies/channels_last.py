from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from .. import private
from ..patching import Function, Patches
from . import Remedy

ABOUT = {
    "title": "channels_last",
    "does": "Hands every 2-D and 3-D convolution its input and weight in channels-last layout, which the layers "
    "after it keep. Parameters and checkpoints keep their own layout.",
    "applies": "Convolutions spend time transposing, or 2-D norm and depthwise kernels are slow.",
    "numbers": "Other kernels round differently.",
    "options": {},
}

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Implementation(Remedy):
    def activate(self, undo: Patches) -> None:
        for name in ("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"):
            undo.wrap(functional, name, _convolve)
        undo.wrap(torch.Tensor, "view", _view)


def _convolve(convolve: Function, input: torch.Tensor, weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if input.dim() == weight.dim():
        layout, dtype = _FORMATS[weight.dim()], private.autocast_dtype(weight.device.type)
        # One copy does both the cast and the change of layout.
        input, weight = (
            tensor.to(
                dtype if dtype is not None and tensor.dtype == torch.float32 else tensor.dtype, memory_format=layout
            )
            for tensor in (input, weight)
        )
    return convolve(input, weight, *args, **kwargs)


def _view(view: Function, tensor: torch.Tensor, *shape: Any, **kwargs: Any) -> Any:
    """`x.view(n, -1)` after a convolution cannot be a view in this layout."""
    if tensor.dim() in _FORMATS and shape and not isinstance(shape[0], torch.dtype) and not tensor.is_contiguous():
        return tensor.reshape(*shape)
    return view(tensor, *shape, **kwargs)
