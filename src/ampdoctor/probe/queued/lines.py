"""Marks a recording with each line of the user's code, and with the lines that make the step's input."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

from ..core.clocks import now
from ..core.frames import end_tracing, is_users, site_of, user_frames
from .recording import Recording

_MOST_MARKS, _ITEMS_LOOKED_AT, _DEEPEST = 20_000, 4, 2


class _Begun(NamedTuple):
    at: float
    work: int
    variables: dict[str, int]  # the id of each value


class Lines:
    """A line makes input if it binds a name to new arrays, and neither calls the model nor waits for its results."""

    def __init__(self, recording: Recording, work: Callable[[], int], is_data: Callable[[Any], bool]) -> None:
        self._recording, self._work, self._is_data = recording, work, is_data
        self._begun: dict[FrameType, _Begun] = {}
        self._marks = 0
        self._previous = sys.gettrace()

    def start(self) -> None:
        for frame in user_frames():
            frame.f_trace = self._trace_line
        sys.settrace(self._trace_call)

    def stop(self) -> None:
        end_tracing(self._previous)
        self._marks, self._begun = _MOST_MARKS, {}

    def _trace_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        # A function that a library calls may be part of the model, which is being traced.
        caller = frame.f_back
        return self._trace_line if caller and caller.f_trace and is_users(frame.f_code.co_filename) else None

    def _trace_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._marks >= _MOST_MARKS:
            return None
        variables, begun = frame.f_locals, self._begun.pop(frame, None)
        if begun and begun.work == self._work():
            new = (value for name, value in list(variables.items()) if begun.variables.get(name) != id(value))
            if any(self._holds_data(value) for value in new):
                self._recording.host(f"ampdoctor::input {round((now() - begun.at) * 1e6)}")
        self._marks += 1
        if event == "line":
            self._recording.line(site_of(frame))
            self._begun[frame] = _Begun(now(), self._work(), {name: id(value) for name, value in variables.items()})
        elif event == "return" and frame.f_back is not None and frame.f_back.f_trace:
            self._recording.line(site_of(frame.f_back))
        return self._trace_line

    def _holds_data(self, value: Any, depth: int = 0) -> bool:
        try:
            if hasattr(type(value), "shape") and not isinstance(value, type):
                return len(value.shape) > 0 and self._is_data(value)
            if depth == _DEEPEST or not isinstance(value, (Mapping, tuple, list)):
                return False
            items = value.values() if isinstance(value, Mapping) else value
            return any(self._holds_data(item, depth + 1) for item in islice(items, _ITEMS_LOOKED_AT))
        except Exception:  # the script's own objects may raise anything
            return False
