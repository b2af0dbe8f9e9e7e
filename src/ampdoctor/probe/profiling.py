"""Profiles a few steps, with marks for modules, source lines and functions that produce input."""

from __future__ import annotations

import inspect
import os
import sys
import tempfile
import weakref
from collections.abc import Generator
from itertools import islice
from types import FrameType
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import torch
from torch.autograd.profiler import record_function

from . import devices, private
from .clocks import now
from .frames import is_users, site_of, user_frames, user_site
from .job import Job
from .models import Model
from .patching import Function
from .taps import Tap, module_paths, tapped
from .tensors import tensors_in

if TYPE_CHECKING:
    from .loop import Loop

_MOST_MARKS = 20_000


def profile(loop: Loop, order: dict[str, Any]) -> Generator[None, None, dict[str, Any]]:
    job = loop.job
    for _ in range(order["settle"]):
        yield
    activities = [torch.profiler.ProfilerActivity.CPU]
    if job.device == "cuda":
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    modules = _Modules(job)
    # Dynamo would compile the tracer and the submodule marks along with the model.
    detailed = not private.has_compiled()
    lines = _Lines(loop, modules)
    devices.synchronize(job.device)
    with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
        if detailed:
            lines.start()
        for number in range(order["steps"]):
            with record_function(f"ProfilerStep#{number}"):
                _mark_line()
                yield from tapped(loop, modules, 1, modules.nested if detailed else None)
        lines.stop()
        devices.synchronize(job.device)
    handle, path = tempfile.mkstemp(".json", "trace.", loop.plan["folder"])
    os.close(handle)
    profiler.export_chrome_trace(path)
    return {"trace": path}


def _mark(name: str) -> None:
    with record_function(name):
        pass


def _printable(text: str) -> str:
    """Kineto writes quotes unescaped, and replaces a name that is not plain ASCII."""
    return quote(text, safe="/", errors="replace")


def _mark_line() -> None:
    site = user_site()
    if site is not None:
        _mark(f"ampdoctor::line {_printable(site[0])}:{site[1]}")


class _Modules(Tap):
    def __init__(self, job: Job) -> None:
        self.outputs: list[weakref.ref[torch.Tensor]] = []  # of the last call
        self._names = {key: f"ampdoctor::module {_printable(path)}" for key, path in module_paths(job).items()}

    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        def marked(*args: Any, **kwargs: Any) -> Any:
            _mark_line()
            with record_function(self._names.get(id(module), f"ampdoctor::module {_printable(model.name)}")):
                output = call(*args, **kwargs)
            self.outputs = list(map(weakref.ref, tensors_in(output)))
            return output

        return marked

    def nested(self, call: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        name = self._names.get(id(module))
        if name is None:
            return call(module, *args, **kwargs)
        with record_function(name):
            return call(module, *args, **kwargs)


class _Lines:
    """Marks each line of the user's code as it runs. The profiler's own stacks give only a function's first line."""

    def __init__(self, loop: Loop, modules: _Modules) -> None:
        self._loop, self._modules = loop, modules
        self._marks = 0
        self._last: tuple[str, int] | None = None
        self._entered: dict[FrameType, tuple[float, int]] = {}
        self._previous = sys.gettrace()
        self._active = False

    def start(self) -> None:
        self._active = True
        for frame in user_frames():
            frame.f_trace = self._trace_line
        sys.settrace(self._trace_call)

    def stop(self) -> None:
        self._active = False
        sys.settrace(self._previous)
        for frame in user_frames():
            frame.f_trace = None

    def _trace_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        if not is_users(frame.f_code.co_filename) or self._loop.meter.in_loader:
            return None
        if not self._loop.job.busy and not self._works_on_model(frame):
            self._entered[frame] = (now(), self._loop.witness.work)
        return self._trace_line

    def _works_on_model(self, frame: FrameType) -> bool:
        """True for a model's own method, such as a `forward` that is called by name, and for post-processing."""
        code = frame.f_code
        if code.co_flags & inspect.CO_GENERATOR:
            return False
        arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
        if (
            arguments
            and isinstance(arguments[0], torch.nn.Module)
            and next(arguments[0].parameters(), None) is not None
        ):
            return True
        outputs = [reference() for reference in self._modules.outputs]
        results = {id(output) for output in outputs if output is not None}
        return any(
            id(each) in results or each.grad_fn is not None for each in _parts(arguments) if torch.is_tensor(each)
        )

    def _trace_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if not self._active:
            return None
        if event == "line":
            self._mark(frame)
        elif event == "return":
            entered = self._entered.pop(frame, None)
            # A function or generator that hands back data and never touched the model is fetching input.
            if entered and entered[1] == self._loop.witness.work and _holds_data(arg):
                _mark(f"ampdoctor::input {round((now() - entered[0]) * 1e6)}")
            caller = frame.f_back
            while caller is not None and not is_users(caller.f_code.co_filename):
                caller = caller.f_back
            if caller is not None:
                self._mark(caller)
        return self._trace_line

    def _mark(self, frame: FrameType) -> None:
        site = site_of(frame)
        if site != self._last and self._marks < _MOST_MARKS:
            self._last, self._marks = site, self._marks + 1
            _mark(f"ampdoctor::line {_printable(site[0])}:{site[1]}")


def _parts(value: Any, depth: int = 0) -> list[Any]:
    """The first few leaves, since an argument may be a whole dataset."""
    if depth == 3 or not isinstance(value, (dict, tuple, list)):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [part for item in islice(items, 8) for part in _parts(item, depth + 1)]


def _holds_data(value: Any) -> bool:
    arrays = [part for part in _parts(value) if hasattr(type(part), "shape") and len(part.shape) > 0]
    return bool(arrays) and all(getattr(array, "grad_fn", None) is None for array in arrays)
