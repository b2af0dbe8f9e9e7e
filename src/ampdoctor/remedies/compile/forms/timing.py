"""Times two forms of an operator on the GPU, where the faster one depends on the device and on cuDNN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ....probe.core.patching import Function
from ....probe.torch.autocasting import own_autocast

_TRIES = 12


def gain(usual: Function, other: Function, shapes: Sequence[torch.Size], dtype: Any, device: Any) -> float:
    """Both are given channels-last tensors of these shapes, which need a gradient."""
    options = {"dtype": dtype, "device": device, "memory_format": torch.channels_last}
    try:
        tensors = [torch.empty(shape, **options).zero_().requires_grad_() for shape in shapes]
        with own_autocast(device.type, None), torch.enable_grad(), torch.cuda.device(device):
            return _least_ms(usual, tensors) / _least_ms(other, tensors)
    except RuntimeError:  # no memory to spare
        return 0.0


def _least_ms(form: Function, tensors: list[torch.Tensor]) -> float:
    events: list[Any] = [torch.cuda.Event(enable_timing=True) for _ in range(_TRIES + 1)]
    events[0].record()
    for event in events[1:]:
        form(*tensors)
        event.record()
    events[-1].synchronize()
    return float(min(begin.elapsed_time(end) for begin, end in zip(events, events[1:])))
