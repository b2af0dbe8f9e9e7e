"""Watches the script's own timing: what the device was doing at each clock reading, and at each model call."""

from __future__ import annotations

import sys
import warnings
from functools import partial
from typing import Any

import torch

from .clocks import Clocks, now
from .patching import Function, Patches

_SYNC_WARNING = "called a synchronizing CUDA operation"
_CALLS_MARKED_PER_PHASE = 200


class Witness:
    """While `watching`, the script runs as written and readings carry device times. Afterwards they only count."""

    def __init__(self, clocks: Clocks, lasting: Patches) -> None:
        self.watching = True
        self.calls = 0
        self.phase_starts = [0]
        self._clocks = clocks
        self.work = 0
        self.paused = 0.0  # seconds for which the probe has held the script up
        self._unsynced = False
        self._readings: list[dict[str, Any]] = [dict(reading, watched=True) for reading in clocks.early]
        self._origin: tuple[Any, float] | None = None
        self._patches = Patches()
        self._record = torch.cuda.Event.record
        clocks.on_reading = self._note
        lasting.wrap(torch.cuda.Event, "record", self._event_recorded)

    def new_phase(self, first_call: int) -> None:
        self.phase_starts.append(first_call)
        self._clocks.new_phase()

    def model_called(self, on_gpu: bool) -> None:
        if self.watching:
            if on_gpu and self._origin is None:
                self._watch_device()
            if self.calls - self.phase_starts[-1] < _CALLS_MARKED_PER_PHASE:
                self._note({"file": "", "line": 0, "time": now()})
        self.calls += 1

    def work_queued(self) -> None:
        self.work += 1
        if self.watching and self._origin is not None:
            self._unsynced = True
            # Set anew each time, since scripts install their own filters and handlers.
            warnings.filterwarnings("always", _SYNC_WARNING)
            if getattr(warnings.showwarning, "func", None) != self._warned:
                warnings.showwarning = partial(self._warned, warnings.showwarning)

    def stop_watching(self) -> None:
        self.watching = False
        self._patches.close()

    def drain(self) -> list[dict[str, Any]]:
        """Hands over the readings so far. It waits for the device, but does not count as the script's doing."""
        readings, self._readings = self._readings, []
        unsynced = self._unsynced
        for reading in readings:
            event = reading.pop("event", None)
            if event is not None and self._origin is not None:
                event.synchronize()
                reading["done"] = max(reading["time"], self._origin[1] + self._origin[0].elapsed_time(event) / 1000)
        self._unsynced = unsynced
        return readings

    def drain_safely(self) -> list[dict[str, Any]]:
        try:
            return self.drain()
        except RuntimeError:  # the script died of a CUDA error
            return []

    def _note(self, reading: dict[str, Any]) -> None:
        reading.update(calls=self.calls, work=self.work, watched=self.watching, paused=self.paused)
        if self.watching and self._origin is not None and not torch.cuda.is_current_stream_capturing():
            # An event tells when the device got here without making the host wait.
            reading.update(event=self._new_event(), unsynced=self._unsynced)
        self._readings.append(reading)

    def _new_event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        self._record(event)
        return event

    def _watch_device(self) -> None:
        torch.cuda.synchronize()
        self._origin = (self._new_event(), now())
        for owner in (torch.cuda, torch.cuda.Event, torch.cuda.Stream, getattr(torch, "accelerator", None)):
            self._patches.wrap(owner, "synchronize", self._synchronised)
        if torch.cuda.get_sync_debug_mode() == 0:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                torch.cuda.set_sync_debug_mode("warn")
            self._patches.callback(torch.cuda.set_sync_debug_mode, "default")
        warnings.filterwarnings("ignore", _SYNC_WARNING)

    def _synchronised(self, synchronize: Function, *args: Any, **kwargs: Any) -> Any:
        self._unsynced = False
        return synchronize(*args, **kwargs)

    def _warned(self, show: Function, message: object, *args: Any, **kwargs: Any) -> None:
        if _SYNC_WARNING in str(message):
            self._unsynced = False
        else:
            show(message, *args, **kwargs)

    def _event_recorded(self, record: Function, *args: Any, **kwargs: Any) -> Any:
        self._clocks.note(sys._getframe(2), on_device=True)
        return record(*args, **kwargs)
