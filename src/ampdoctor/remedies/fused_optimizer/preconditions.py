"""What torch's fused optimizers need, and do not check."""

from __future__ import annotations

from itertools import chain, compress
from operator import attrgetter
from typing import Any

import torch

from ...probe.core.frames import all_frames, locals_of
from ...probe.torch import compat
from ...probe.torch.tensors import ORDINARY

ADAMS = (torch.optim.Adam, torch.optim.AdamW)
_DTYPES = {"cpu": (torch.float32, torch.float64), "cuda": (torch.float32, torch.float64, torch.float16, torch.bfloat16)}
_KIND, _IS_SPARSE = attrgetter("dtype", "device"), attrgetter("is_sparse")
_stride, _is_contiguous = torch.Tensor.stride, torch.Tensor.is_contiguous


class Update:
    """The tensors of one group's update."""

    def __init__(self, optimizer: Any, group: dict[str, Any], weights: list[torch.Tensor]) -> None:
        self.group, self.weights = group, weights
        self.gradients = [weight.grad for weight in weights]
        self.states = [state or {} for state in map(optimizer.state.get, weights)]
        self.moments = [[state.get(name) for state in self.states] for name in _state_names(optimizer, group)]
        self.count_anew()

    def count_anew(self) -> None:
        self.counts = [state["step"] for state in self.states if "step" in state]

    def tensors(self) -> list[Any]:
        return list(chain(self.weights, self.gradients, *self.moments, self.counts))


def settings_obstacle(optimizer: Any, group: dict[str, Any]) -> str | None:
    if type(optimizer) not in (*ADAMS, torch.optim.SGD) or "fused" not in optimizer.defaults:
        return f"{type(optimizer).__name__} has no fused form in this torch"
    numbers = (group["lr"], *group.get("betas", ()))
    if group.get("differentiable") or group.get("capturable") or any(map(torch.is_tensor, numbers)):
        return "the optimizer is differentiable or capturable, or has tensors for its settings"
    return None


def layout_obstacle(update: Update) -> str | None:
    weights = update.weights
    if not set(map(type, weights)) <= ORDINARY:
        return "the weights are sharded, or tensors of another class"
    kinds = list(map(_KIND, weights))
    for dtype, device in set(kinds):
        if dtype not in _DTYPES.get(device.type, ()) or not compat.can_fuse_updates(device.type):
            return f"there is no dependable fused update for {dtype} on {device.type}"
    if update.group.get("momentum") and len({buffer is None for buffer in update.moments[0]}) > 1:
        return "only some of the weights have a momentum buffer"
    strides, is_dense = list(map(_stride, weights)), all(map(_is_dense, weights))
    if not (is_dense and all(_match(kinds, strides, tensors) for tensors in (update.gradients, *update.moments))):
        return "a weight, its gradient and its state differ in layout, dtype or device, or have gaps in memory"
    return None


def edit_obstacle(optimizer: Any) -> str | None:
    """`fused=True` in the source holds for every later update, and the script's trainer sees it."""
    if any(group.get("momentum") for group in optimizer.param_groups):
        return "fused SGD with momentum gives NaN after a skipped first step, and fails when a layer is unfrozen"
    if any(group.get("foreach") for group in optimizer.param_groups):
        return "the optimizer has foreach=True, which excludes fused=True"
    for frame in all_frames():
        trainer = locals_of(frame).get("self") if "lightning" in str(frame.f_globals.get("__name__")) else None
        if getattr(trainer, "__dict__", {}).get("gradient_clip_val"):
            return "Lightning refuses a fused optimizer together with gradient_clip_val"
    return None


def _state_names(optimizer: Any, group: dict[str, Any]) -> tuple[str, ...]:
    if type(optimizer) in ADAMS:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + bool(group["amsgrad"])]
    return ("momentum_buffer",) if group.get("momentum") else ()


def _match(kinds: list[Any], strides: list[Any], tensors: list[Any]) -> bool:
    if set(map(type, tensors)) != {torch.Tensor}:
        exist = [tensor is not None for tensor in tensors]
        kinds, strides, tensors = (list(compress(each, exist)) for each in (kinds, strides, tensors))
        if not set(map(type, tensors)) <= ORDINARY:
            return False
    if any(map(_IS_SPARSE, tensors)) or list(map(_KIND, tensors)) != kinds:
        return False
    return list(map(_stride, tensors)) == strides


def _is_dense(weight: torch.Tensor) -> bool:
    return (
        _is_contiguous(weight)
        or weight.permute(sorted(range(weight.dim()), key=weight.stride, reverse=True)).is_contiguous()
    )
