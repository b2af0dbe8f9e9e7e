from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ...probe.core.patching import ByIdentity, Function, Patches
from ...probe.torch import compat
from ...probe.torch.copies import Cached, notice_foreach_writes
from ...probe.torch.job import Job
from ...probe.torch.operators import Replacement
from ...probe.torch.remedy import Obstacles, Remedy
from ...probe.torch.tensors import HALF
from ..spec import NoOptions

_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_PRODUCTS = ("addmm", "mm", "matmul")  # GPT-2's layers use the first
_OPERATORS = [
    *((functional, name) for name in _LAYERS),
    *((torch, name) for name in _PRODUCTS),
    (torch.Tensor, "__matmul__"),
]
# The copies stop where a GPU would have less than this share of its memory to spare.
_SPARE_MEMORY = 0.25


class Implementation(Remedy[NoOptions]):
    order = 15

    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        return Obstacles(None if compat.watch_for_writes(torch.ones(1)) else "it needs torch 2.3")

    def set_up(self) -> None:
        self._copies: ByIdentity[Cached] = ByIdentity()
        self._left_alone: ByIdentity[bool] = ByIdentity()

    def activate(self, undo: Patches) -> None:
        if reason := self.obstacles(self.job).remedy:
            return self.step_aside(reason)
        notice_foreach_writes(undo)
        # Writes under another setting went unseen.
        for weight, cached in self._copies.items():
            if not cached.revalidate(weight):
                self._drop(weight)

    def replacements(self) -> list[Replacement]:
        return [Replacement(owner, name, self._with_copies, compiles=False) for owner, name in _OPERATORS]

    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        # A recorded graph reads the copies without asking.
        if self.job.graph_runners:
            for weight, cached in self._copies.items():
                self._still_holds(weight, cached)

    def _with_copies(self, operator: Function, *args: Any, **kwargs: Any) -> Any:
        is_cast = args and isinstance(args[0], torch.Tensor) and "out" not in kwargs
        dtype = compat.autocast_dtype(args[0].device.type) if is_cast else None
        if dtype in HALF:
            args = (*[self._in_half(value, dtype) for value in args[:3]], *args[3:])
        return operator(*args, **kwargs)

    def _in_half(self, weight: Any, dtype: torch.dtype) -> Any:
        if type(weight) is not torch.nn.Parameter or weight.dtype is not torch.float32 or weight in self._left_alone:
            return weight
        if weight.requires_grad and (torch.is_grad_enabled() or self.job.trains):
            return weight
        cached = self._copies.get(weight)
        if cached is None:
            if _is_memory_short(weight):
                self._leave_alone(weight, "too little GPU memory is left for more copies")
                return weight
            if not (self.job.in_recipe or compat.watch_for_writes(weight)):
                with torch.inference_mode(weight.is_inference()):
                    weight.data = weight.detach().clone()  # out of a mapped file, as the advised cast would take it
            cached = self._copies[weight] = Cached(weight, dtype)
        if cached.tensor.dtype is not dtype or not self._still_holds(weight, cached):
            return weight
        return cached.tensor

    def _still_holds(self, weight: torch.Tensor, cached: Cached) -> bool:
        if cached.is_current(weight) or cached.revalidate(weight):
            return True
        self._drop(weight)
        return False

    def _drop(self, weight: torch.Tensor) -> None:
        self._copies.discard(weight)
        self.job.graph_runners.clear()
        self._leave_alone(weight, "some weights change, or lie in memory whose changes it cannot see")

    def _leave_alone(self, weight: torch.Tensor, reason: str) -> None:
        self._left_alone[weight] = True
        self.pass_over(reason)


def _is_memory_short(weight: torch.Tensor) -> bool:
    if not weight.is_cuda:
        return False
    if torch.cuda.is_current_stream_capturing():
        return True
    total = torch.cuda.get_device_properties(weight.device).total_memory
    return bool(torch.cuda.memory_reserved(weight.device) + 2 * weight.numel() > (1 - _SPARE_MEMORY) * total)
