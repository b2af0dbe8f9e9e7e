"""Tells a model that the script keeps out of autocast from one that it tries both ways, as with `enabled=amp`."""

from __future__ import annotations

from collections.abc import Hashable


class AutocastSwitches:
    def __init__(self) -> None:
        self._ever_on: set[Hashable] = set()
        self._both_ways_in_a_step: set[Hashable] = set()
        self._in_this_step: dict[Hashable, bool] = {}

    def note_call(self, call: Hashable, is_on: bool) -> None:
        if is_on:
            self._ever_on.add(call)
        if self._in_this_step.setdefault(call, is_on) != is_on:
            self._both_ways_in_a_step.add(call)

    def next_step(self) -> None:
        self._in_this_step.clear()

    def is_flipped(self, call: Hashable) -> bool:
        return call in self._ever_on and call not in self._both_ways_in_a_step
