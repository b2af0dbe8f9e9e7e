"""Marks a profile with each line of the user's code, and with the calls that produce input.

The profiler's own stacks give only a function's first line.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Mapping
from itertools import islice
from types import FrameType
from typing import Any
from urllib.parse import quote

import torch
from torch.autograd.profiler import record_function

from ..core.clocks import now
from ..core.frames import Site, end_tracing, is_users, site_of, user_frames
from .taps import StepContext
from .tensors import tensors_in

_MOST_MARKS = 20_000
# A line that loops is marked again, since tracing slows it far more than one that runs once.
_LOOPING = 16
# Their calls show in the profile as operators and loaders.
_PROFILED_PACKAGES = ("torch", __name__.partition(".")[0])


def printable(text: str) -> str:
    """Kineto writes quotes unescaped, and replaces a name that is not plain ASCII."""
    return quote(text, safe="/", errors="replace")


def mark_line(site: Site | None) -> None:
    if site is not None:
        _mark(f"ampdoctor::line {printable(site[0])}:{site[1]}")


def _mark(name: str) -> None:
    with record_function(name):
        pass


class Lines:
    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._marks = self._repeats = 0
        self._last: Site | None = None
        self._entered: dict[FrameType, tuple[float, int, bool]] = {}
        self._outputs: list[weakref.ref[torch.Tensor]] = []
        self._previous = sys.gettrace()
        self._active = False

    def start(self) -> None:
        self._active = True
        for frame in user_frames():
            frame.f_trace = self._trace_line
        sys.settrace(self._trace_call)

    def stop(self) -> None:
        self._active = False
        end_tracing(self._previous)

    def note_output(self, output: Any) -> None:
        self._outputs = list(map(weakref.ref, tensors_in(output)))

    def _trace_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        context = self._context
        if is_users(frame.f_code.co_filename):
            if context.timer.in_loader:
                return None
            if not context.job.busy:
                self._enter(frame, in_library=False)
            return self._trace_line
        if context.job.busy or frame.f_back is None or not is_users(frame.f_back.f_code.co_filename):
            return None
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _PROFILED_PACKAGES:
            return None
        # A tokenizer, a queue or a file reader that the loop calls itself.
        self._enter(frame, in_library=True)
        frame.f_trace_lines = False
        return self._trace_return

    def _trace_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if not self._active:
            return None
        if event == "line":
            self._mark_place(frame)
        elif event == "return":
            self._leave(frame, arg)
            caller = frame.f_back
            while caller is not None and not is_users(caller.f_code.co_filename):
                caller = caller.f_back
            if caller is not None:
                self._mark_place(caller)
        return self._trace_line

    def _trace_return(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._active and event == "return":
            self._leave(frame, arg)
        return self._trace_return

    def _enter(self, frame: FrameType, in_library: bool) -> None:
        code = frame.f_code
        count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
        # A generator's arguments are those of its first call.
        names = () if code.co_flags & inspect.CO_GENERATOR else code.co_varnames[:count]
        arguments = [frame.f_locals.get(name) for name in names]
        arrays = [array for argument in arguments for array in arrays_in(argument)]
        outputs = {id(output) for output in (reference() for reference in self._outputs) if output is not None}
        # A model's own method, such as a `forward` that is called by name, and post-processing are not input.
        if (
            arguments
            and isinstance(arguments[0], torch.nn.Module)
            and next(arguments[0].parameters(), None) is not None
        ):
            return
        if not any(id(array) in outputs or _is_differentiated(array) for array in arrays):
            self._entered[frame] = (now(), self._context.user_timers.work, in_library and bool(arrays))

    def _leave(self, frame: FrameType, result: Any) -> None:
        """A call that hands back data and never touched the model was fetching input."""
        if frame not in self._entered:
            return
        began, work, may_be_metric = self._entered.pop(frame)
        arrays = [array for array in arrays_in(result) if torch.is_tensor(array) or not may_be_metric]
        if work == self._context.user_timers.work and arrays and not any(map(_is_differentiated, arrays)):
            _mark(f"ampdoctor::input {round((now() - began) * 1e6)}")

    def _mark_place(self, frame: FrameType) -> None:
        site = site_of(frame)
        self._repeats = self._repeats + 1 if site == self._last else 0
        if self._repeats in (0, _LOOPING) and self._marks < _MOST_MARKS:
            self._last, self._marks = site, self._marks + 1
            mark_line(site)


def _is_differentiated(array: Any) -> bool:
    return isinstance(array, torch.Tensor) and array.grad_fn is not None


def arrays_in(value: Any, depth: int = 0) -> list[Any]:
    """Among the first few items only, since a value may be a whole dataset."""
    try:
        if hasattr(type(value), "shape"):
            return [value] if len(value.shape) else []
        if depth == 3 or not isinstance(value, (Mapping, tuple, list)):
            return []
        items = value.values() if isinstance(value, Mapping) else value
        return [array for item in islice(items, 8) for array in arrays_in(item, depth + 1)]
    except Exception:  # an object that is still being constructed, or a lazy one
        return []
