"""Keeps recent weights on the host. Without a GradScaler, a bad step spoils the real ones before it is noticed."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from ..tensors import ORDINARY, is_plain

_MOST_BYTES = 2 << 30
# A copy takes about a second for each 20 GB, and may have this share of the job's time.
_BYTES_A_SECOND, _SHARE_OF_TIME = 20e9, 0.002
_SECONDS_A_TENSOR = 2e-5


class Snapshots:
    """Two take turns, so that a spoilt one never replaces the last sound one."""

    def __init__(self) -> None:
        self._copies: list[tuple[int, dict[int, torch.Tensor]]] = []  # the step, and by the id of a weight
        self._next_at = 0.0

    def take_if_due(self, modules: Callable[[], list[torch.nn.Module]], step: int, sound_until: int) -> None:
        if time.monotonic() < self._next_at or (self._copies and self._copies[-1][0] > sound_until):
            return
        weights = [weight for module in modules() for weight in module.parameters() if weight.requires_grad]
        size = sum(weight.numel() * weight.element_size() for weight in weights)
        if size > _MOST_BYTES or not all(type(weight) in ORDINARY and is_plain(weight) for weight in weights):
            self._next_at = float("inf")
            return
        copies = self._copies.pop(0)[1] if len(self._copies) == 2 else {}
        for weight in weights:
            if id(weight) not in copies or copies[id(weight)].shape != weight.shape:
                copies[id(weight)] = torch.empty_like(weight, device="cpu", pin_memory=weight.is_cuda)
            copies[id(weight)].copy_(weight.detach(), non_blocking=True)
        self._copies.append((step, copies))
        self._next_at = time.monotonic() + (size / _BYTES_A_SECOND + len(weights) * _SECONDS_A_TENSOR) / _SHARE_OF_TIME

    def latest_sound(self) -> tuple[int, dict[int, torch.Tensor]] | None:
        """Once the device has finished its work."""
        sound = (
            each for each in reversed(self._copies) if all(bool(copy.isfinite().all()) for copy in each[1].values())
        )
        return next(sound, None)
