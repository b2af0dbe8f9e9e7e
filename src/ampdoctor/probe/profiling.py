"""Profiles a few steps, with marks for modules, source lines and functions that produce input."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.profiler import record_function

from . import devices, private
from .frames import user_site
from .job import Job
from .lines import Lines, mark_line, printable
from .models import Model
from .patching import Function
from .taps import Tap, module_paths, tapped

if TYPE_CHECKING:
    from .loop import Loop


def profile(loop: Loop, order: dict[str, Any]) -> Generator[None, None, dict[str, Any]]:
    job = loop.job
    for _ in range(order["settle"]):
        yield
    activities = [torch.profiler.ProfilerActivity.CPU]
    if job.device == "cuda":
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    lines = Lines(loop)
    modules = _Modules(job, lines)
    # Dynamo would compile the tracer and the submodule marks along with the model.
    detailed = not private.has_compiled()
    interruptions, shapes = loop.meter.interruptions, loop.meter.shapes_seen
    devices.synchronize(job.device, job.device_index)
    with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
        if detailed:
            lines.start()
        for number in range(order["steps"]):
            with record_function(f"ProfilerStep#{number}"):
                mark_line(user_site())
                yield from tapped(loop, modules, 1, modules.nested if detailed else None)
        lines.stop()
        devices.synchronize(job.device, job.device_index)
    handle, path = tempfile.mkstemp(".json", "trace.", loop.plan["folder"])
    os.close(handle)
    profiler.export_chrome_trace(path)
    return {
        "trace": path,
        "interrupted": loop.meter.interruptions > interruptions,
        "new_shapes": loop.meter.new_shapes_since(shapes),
    }


class _Modules(Tap):
    def __init__(self, job: Job, lines: Lines) -> None:
        self._lines = lines
        self._names = {key: f"ampdoctor::module {printable(path)}" for key, path in module_paths(job).items()}

    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        def marked(*args: Any, **kwargs: Any) -> Any:
            mark_line(user_site())
            with record_function(self._names.get(id(module), f"ampdoctor::module {printable(model.name)}")):
                output = call(*args, **kwargs)
            self._lines.note_output(output)
            return output

        return marked

    def nested(self, call: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        name = self._names.get(id(module))
        if name is None:
            return call(module, *args, **kwargs)
        with record_function(name):
            return call(module, *args, **kwargs)
