"""Raises an added loss scale at once: GradScaler doubles only every 2000 steps, while small gradients vanish."""

from __future__ import annotations

import math
from typing import Any

import torch

from .patching import Function
from .tensors import is_plain, weights_of

# Until the first overflow, the largest gradient is brought near this, which is 1/256 of fp16's range.
_LARGEST_GRADIENT = 256.0
_MOST_UPDATES_BETWEEN_LOOKS = 256
_LARGEST_SCALE, _LARGEST_FOR_HALF_LOSS = 2.0**24, 2.0**15


class Headroom:
    def __init__(self, scale: float) -> None:
        self._updates_to_look, self._interval = 0, 1
        self._raise_to: float | None = None
        self._highest, self._ceiling = scale, _LARGEST_SCALE
        self.paused = False

    def look_soon(self) -> None:
        self._updates_to_look = 0

    def note_update(self) -> None:
        self._updates_to_look -= 1

    def note_half_loss(self) -> None:
        self._ceiling = min(self._ceiling, _LARGEST_FOR_HALF_LOSS)

    def take_new_scale(self) -> float | None:
        if self.paused:
            return None
        raised, self._raise_to = self._raise_to, None
        return raised

    def look(self, scaler: Any, optimizers: Function) -> None:
        """While the gradients are scaled. Under DDP every rank sees the same ones, and so chooses the same scale."""
        if self.paused or self._updates_to_look > 0 or self._highest >= self._ceiling:
            return
        # Gradients change fastest at first.
        self._updates_to_look = self._interval = min(2 * self._interval, _MOST_UPDATES_BETWEEN_LOOKS)
        scale, largest = scaler.get_scale(), _largest_gradient(optimizers())
        if scale < self._highest or not math.isfinite(largest):
            self._ceiling = 0.0
        elif largest < _LARGEST_GRADIENT / 2:
            # Where all have vanished, they give no hint of how far to go.
            factor = 2.0 ** int(math.log2(_LARGEST_GRADIENT / (largest or 1.0)))
            self._highest = self._raise_to = min(scale * factor, self._ceiling)
            self._updates_to_look = self._interval = 1


def _largest_gradient(optimizers: list[Any]) -> float:
    gradients = [weight.grad for weight in weights_of(*optimizers)]
    peaks = [each.abs().max() for each in gradients if type(each) is torch.Tensor and is_plain(each) and each.numel()]
    return float(torch.stack([peak.to(peaks[0]) for peak in peaks]).max()) if peaks else math.inf
