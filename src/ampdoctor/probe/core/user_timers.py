"""Logs the script's own timing: what the device was doing at each clock reading, and at each model call."""

from __future__ import annotations

from typing import Any

from ..wire import Reading
from .clocks import Clocks, now

_CALLS_MARKED_PER_PHASE = 200


class Markers:
    """Tells when a device reached a point, without making the host wait. The base is for one that queues nothing."""

    unsynced = False  # work was queued, and nothing has waited for it

    def start(self) -> None:
        """Called before each model call while the script runs as written."""

    def stop(self) -> None: ...

    def work_queued(self) -> None: ...

    def mark(self) -> Any:
        """None where no mark can be set."""

    def reached_at(self, mark: Any) -> float:
        """On the host's clock. It may wait for the device, which does not count as the script's doing."""
        raise NotImplementedError


class UserTimerLog:
    """While it is watching, the script runs as written and readings carry device times. Afterwards they only count."""

    def __init__(self, clocks: Clocks, markers: Markers) -> None:
        self.calls = self.work = 0
        self.phase_starts = [0]
        self.paused = 0.0  # seconds for which the probe has held the script up
        self._clocks, self._markers = clocks, markers
        self._watching = True
        self._readings: list[tuple[Reading, Any]] = [(reading, None) for reading in clocks.early]
        self._read_at = {0} if clocks.early else set()  # after how many model calls, for the first two
        clocks.listeners.append(self._note)

    def new_phase(self, first_call: int) -> None:
        self.phase_starts.append(first_call)
        self._clocks.new_phase()

    def times_first(self, calls: int) -> bool:
        """Whether the script has read a clock on both sides of one of its first model calls."""
        return sum(at <= calls for at in self._read_at) > 1

    def model_called(self) -> None:
        if self._watching:
            self._markers.start()
            if self.calls - self.phase_starts[-1] < _CALLS_MARKED_PER_PHASE:
                self._note(Reading("", 0, now()))
        self.calls += 1

    def work_queued(self) -> None:
        self.work += 1
        if self._watching:
            self._markers.work_queued()

    def stop_watching(self) -> None:
        self._watching = False
        self._markers.stop()

    def drain(self) -> list[Reading]:
        """Hands over the readings so far."""
        readings, self._readings = self._readings, []
        for reading, mark in readings:
            if mark is not None:
                reading.done = max(reading.time, self._markers.reached_at(mark))
        return [reading for reading, _ in readings]

    def drain_safely(self) -> list[Reading]:
        try:
            return self.drain()
        except RuntimeError:  # the script died of an error on the device
            return []

    def _note(self, reading: Reading) -> None:
        if reading.line and len(self._read_at) < 2:
            self._read_at.add(self.calls)
        reading.calls, reading.work, reading.watched, reading.paused = (
            self.calls,
            self.work,
            self._watching,
            self.paused,
        )
        mark = self._markers.mark() if self._watching else None
        reading.unsynced = mark is not None and self._markers.unsynced
        self._readings.append((reading, mark))
