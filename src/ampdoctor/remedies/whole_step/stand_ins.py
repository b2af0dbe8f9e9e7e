"""What the traced statements call in place of a model that gets the recipe's autocast, and of a GradScaler."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ...probe.core.patching import Function
from ...probe.torch import compat
from ...probe.torch.job import Job
from ...probe.torch.tensors import map_tensors, widen


def stand_in_for(job: Job, callee: Any) -> Function | None:
    if getattr(callee, "__func__", None) is compat.scaler_class().scale:
        return _scaled  # Dynamo does not trace a GradScaler
    autocasting = job.precision.autocasting
    is_added = autocasting.is_added and not (autocasting.asked or job.precision.turned_off)
    if is_added and isinstance(callee, torch.nn.Module):
        is_in_fp32 = {weight.dtype for weight in callee.parameters()} == {torch.float32}
        return partial(_in_bf16, job.device) if is_in_fp32 else None
    return None


def _scaled(scale: Any, loss: torch.Tensor) -> Any:
    scaler = scale.__self__
    return loss * scaler._scale if scaler._enabled else loss


def _in_bf16(device: str, model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device, torch.bfloat16):
        output = model(*args, **kwargs)
    return map_tensors(widen, output)
