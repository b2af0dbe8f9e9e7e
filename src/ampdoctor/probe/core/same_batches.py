"""Gives every block of one round the same batches, for a script whose batches vary in size."""

from __future__ import annotations

import copy
import random
import sys
from collections.abc import Hashable
from typing import Any

_DEEPEST = 3


class SameBatches:
    """A loader still does its work, so that its cost stays in the step. Only what it hands over is replaced."""

    def __init__(self) -> None:
        self.is_repeating = False
        self._round: int | None = None
        self._recorded: dict[Hashable, list[Any]] = {}  # by loader
        self._handed: dict[Hashable, int] | None = None  # None between blocks

    def begin(self, round_: int, rank: int) -> int:
        """Also seeds a script that draws its own batches. Gives the seed, for the framework's generator."""
        self.is_repeating, self._handed = round_ == self._round, {}
        if not self.is_repeating:
            self._round, self._recorded = round_, {}
        seed = round_ * 1024 + rank
        random.seed(seed)
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed(seed)
        return seed

    def end(self) -> None:
        self.is_repeating, self._handed = False, None

    def instead_of(self, batch: Any, loader: Hashable) -> Any:
        if self._handed is None:
            return batch
        recorded, index = self._recorded.setdefault(loader, []), self._handed.get(loader, 0)
        self._handed[loader] = index + 1
        if index == len(recorded):
            recorded.append(batch)
        return own_containers(recorded[index])


def own_containers(value: Any, depth: int = 0) -> Any:
    """Scripts move a batch's tensors to the device in place, and take entries out of it."""
    if hasattr(type(value), "shape") or depth == _DEEPEST:
        return value
    if type(value) in (list, tuple):
        return type(value)(own_containers(item, depth + 1) for item in value)
    if type(value) is dict:
        return {key: own_containers(item, depth + 1) for key, item in value.items()}
    return copy.copy(value)
