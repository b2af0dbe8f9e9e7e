"""Gives every block of one round the same batches, for a script whose batches vary in size."""

from __future__ import annotations

import copy
import random
import sys
from collections.abc import Hashable
from typing import Any

from ..wire import STEPS_FETCHED_AHEAD

_DEEPEST = 3


class SameBatches:
    """A loader still does its work, so that its cost stays in the step. Only what it hands over is replaced."""

    def __init__(self) -> None:
        self._is_repeating = False
        self._first_shapes: list[Hashable] = []  # of this order
        self._left_over: list[Hashable] = []  # those of the order before, if it repeated its batches
        self._round: int | None = None
        self._recorded: dict[Hashable, list[Any]] = {}  # by loader
        self._handed: dict[Hashable, int] | None = None  # None between blocks

    def begin(self, round_: int, rank: int) -> int:
        """Also seeds a script that draws its own batches. Gives the seed, for the framework's generator."""
        self._is_repeating, self._handed = round_ == self._round, {}
        if not self._is_repeating:
            self._round, self._recorded = round_, {}
        seed = round_ * 1024 + rank
        random.seed(seed)
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed(seed)
        return seed

    def end(self) -> None:
        self._left_over, self._first_shapes = self._first_shapes if self._is_repeating else [], []
        self._is_repeating, self._handed = False, None

    def has_repeated(self, shapes: Hashable) -> bool:
        """Whether a step's shapes may have come again by ampdoctor's doing, and not by the script's."""
        is_early = len(self._first_shapes) < STEPS_FETCHED_AHEAD
        self._first_shapes += [shapes] * is_early
        return self._is_repeating or (is_early and shapes in self._left_over)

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
