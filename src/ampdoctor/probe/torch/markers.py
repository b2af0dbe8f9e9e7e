"""CUDA events at the script's clock readings, and a watch on whether it waits for the GPU before them."""

from __future__ import annotations

import sys
import warnings
from functools import partial
from typing import Any

import torch

from ..core.clocks import Clocks, now
from ..core.patching import Function, Patches
from ..core.user_timers import Markers
from .job import Job

_SYNC_WARNING = "called a synchronizing CUDA operation"


class CudaMarkers(Markers):
    def __init__(self, job: Job, clocks: Clocks) -> None:
        self._job, self._clocks = job, clocks
        self._origin: tuple[Any, float] | None = None
        self._index: int | None = None  # events can be compared only on one device
        self._patches = Patches()
        self._record = torch.cuda.Event.record
        job.patches.wrap(torch.cuda.Event, "record", self._event_recorded)

    def start(self) -> None:
        if self._origin is not None or self._job.device != "cuda":
            return
        self._index = self._job.device_index
        torch.cuda.synchronize(self._index)
        self._origin = (self._new_event(), now())
        for owner in (torch.cuda, torch.cuda.Event, torch.cuda.Stream, getattr(torch, "accelerator", None)):
            self._patches.wrap(owner, "synchronize", self._synchronised)
        if torch.cuda.get_sync_debug_mode() == 0:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                torch.cuda.set_sync_debug_mode("warn")
            self._patches.callback(torch.cuda.set_sync_debug_mode, "default")
        warnings.filterwarnings("ignore", _SYNC_WARNING)

    def stop(self) -> None:
        self._patches.close()

    def work_queued(self) -> None:
        if self._origin is not None:
            self.unsynced = True
            # Set anew each time, since scripts install their own filters and handlers.
            warnings.filterwarnings("always", _SYNC_WARNING)
            if getattr(warnings.showwarning, "func", None) != self._warned:
                warnings.showwarning = partial(self._warned, warnings.showwarning)

    def mark(self) -> Any:
        return None if self._origin is None or torch.cuda.is_current_stream_capturing() else self._new_event()

    def reached_at(self, mark: Any) -> float:
        assert self._origin is not None
        unsynced = self.unsynced
        mark.synchronize()
        self.unsynced = unsynced
        return float(self._origin[1] + self._origin[0].elapsed_time(mark) / 1000)

    def _new_event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        self._record(event, torch.cuda.current_stream(self._index))
        return event

    def _synchronised(self, synchronize: Function, *args: Any, **kwargs: Any) -> Any:
        self.unsynced = False
        return synchronize(*args, **kwargs)

    def _warned(self, show: Function, message: object, *args: Any, **kwargs: Any) -> None:
        if _SYNC_WARNING in str(message):
            self.unsynced = False
        else:
            show(message, *args, **kwargs)

    def _event_recorded(self, record: Function, *args: Any, **kwargs: Any) -> Any:
        self._clocks.note(sys._getframe(2), on_device=True)
        return record(*args, **kwargs)
