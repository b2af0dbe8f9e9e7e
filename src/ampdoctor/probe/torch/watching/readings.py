"""Brings single values to the host without ever waiting for the device."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch

_About = TypeVar("_About")
# The host is seldom more than a few steps ahead. Beyond this, a reading is left out rather than waited for.
_SLOTS = 64


class Readings(Generic[_About]):
    def __init__(self) -> None:
        self._pending: deque[tuple[_About, torch.Tensor, Any]] = deque()
        self._free: dict[torch.dtype, list[tuple[torch.Tensor, Any]]] = {}

    def __bool__(self) -> bool:
        return bool(self._pending)

    def request(self, value: torch.Tensor, about: _About) -> None:
        if not value.is_cuda:
            self._pending.append((about, value.clone(), None))
        elif len(self._pending) < _SLOTS and not torch.cuda.is_current_stream_capturing():
            free = self._free.setdefault(value.dtype, [])
            with torch.inference_mode(False):
                slot, event = (
                    free.pop()
                    if free
                    else (torch.empty((), dtype=value.dtype, device="cpu", pin_memory=True), torch.cuda.Event())
                )
            slot.copy_(value.reshape(()), non_blocking=True)
            event.record(torch.cuda.current_stream(value.device))
            self._pending.append((about, slot, event))

    def arrived(self, wait: bool = False) -> Iterator[tuple[_About, float]]:
        while self._pending:
            about, slot, event = self._pending[0]
            if event is not None:
                if wait:
                    event.synchronize()
                elif torch.cuda.is_current_stream_capturing() or not event.query():
                    return
                self._free[slot.dtype].append((slot, event))
            self._pending.popleft()
            yield about, float(slot)
