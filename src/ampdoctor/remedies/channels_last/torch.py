from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ...probe.core.patching import Function
from ...probe.torch import compat
from ...probe.torch.operators import Replacement
from ...probe.torch.remedy import Remedy
from ...probe.torch.tensors import map_tensors
from ..spec import NoOptions
from .layout import FORMATS, Rearranged, marked, settled

_CONVOLUTIONS = ("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d")


class Implementation(Remedy[NoOptions]):
    def set_up(self) -> None:
        Rearranged.met_view = False

    def replacements(self) -> list[Replacement]:
        # The compiler chooses its own layouts.
        return [Replacement(functional, name, self._convolve, compiles=False) for name in _CONVOLUTIONS]

    def finish(self, output: Any) -> Any:
        if Rearranged.met_view:
            self.edit_obstacle = "the model calls view() on a convolution's output, which needs the usual layout"
        return map_tensors(settled, output)

    def _convolve(
        self, convolve: Function, input: torch.Tensor, weight: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            is_usual = (type(input) is Rearranged or input.is_contiguous()) and weight.is_contiguous()
            if is_usual and input.dim() == weight.dim():
                return marked(convolve(_rearranged(input), _rearranged(weight), *args, **kwargs))
        return convolve(settled(input), weight, *args, **kwargs)


def _rearranged(tensor: torch.Tensor) -> torch.Tensor:
    """One copy does both the cast and the change of layout."""
    dtype = compat.autocast_dtype(tensor.device.type) if tensor.dtype == torch.float32 else None
    if tensor.requires_grad and type(tensor) is not Rearranged:
        tensor = tensor.view(-1).view(tensor.shape)  # its gradient then comes back in the usual layout
    return tensor.to(dtype or tensor.dtype, memory_format=FORMATS[tensor.dim()])
