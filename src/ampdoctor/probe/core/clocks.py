"""Notes where the user's code reads a clock. ampdoctor pairs the readings into stopwatches."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..wire import Reading
from .frames import is_users, site_of
from .patching import Builtin, Function

now = time.perf_counter

_CLOCKS = ("time", "perf_counter", "monotonic", "time_ns", "perf_counter_ns", "monotonic_ns")
_READINGS_PER_SITE = 40


class Clocks:
    def __init__(self) -> None:
        self.listeners: list[Callable[[Reading], None]] = []  # one for each framework
        self.early: list[Reading] = []  # from before any framework was imported
        self._counts: dict[tuple[str, int], int] = {}

    def install(self) -> None:
        for name in _CLOCKS:
            setattr(time, name, Builtin(time, name, self._read))

    def new_phase(self) -> None:
        self._counts.clear()

    def note(self, frame: FrameType, on_device: bool = False) -> None:
        if not is_users(frame.f_code.co_filename):
            return
        key = (frame.f_code.co_filename, frame.f_lineno)
        count = self._counts[key] = self._counts.get(key, 0) + 1
        if count <= _READINGS_PER_SITE:
            time = now()
            for listener in self.listeners or [self.early.append]:
                listener(Reading(*site_of(frame), time, on_device=on_device))

    def _read(self, clock: Function) -> Any:
        self.note(sys._getframe(2))
        return clock()
