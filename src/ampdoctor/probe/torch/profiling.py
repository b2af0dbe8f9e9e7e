"""Profiles a few steps, with marks for modules, source lines and functions that produce input."""

from __future__ import annotations

import os
import tempfile
from typing import Any

import torch
from torch.autograd.profiler import record_function

from .. import wire
from ..core.adapter import pass_steps
from ..core.frames import user_site
from ..core.patching import Function
from . import compat
from .devices import device_of
from .job import Job
from .lines import Lines, mark_line, printable
from .models import Model
from .taps import StepContext, Tap, module_paths


def profile(context: StepContext, order: wire.Profile) -> wire.Steps[wire.Trace]:
    job, timer = context.job, context.timer
    yield from pass_steps(order.settle)
    device = device_of(job.device, job.device_index)
    activities = [torch.profiler.ProfilerActivity.CPU]
    if job.device == "cuda":
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    lines = Lines(context)
    modules = _Modules(job, lines)
    # Dynamo would compile the tracer and the submodule marks along with the model.
    detailed = not compat.has_compiled()
    interruptions, shapes = timer.interruptions, timer.shapes_seen
    device.synchronize()
    with compat.profiled(activities) as profiler:
        if detailed:
            lines.start()
        for number in range(order.steps):
            with record_function(f"ProfilerStep#{number}"):
                mark_line(user_site())
                yield from context.tapped_step(modules, modules.nested if detailed else None)
        lines.stop()
        device.synchronize()
    handle, path = tempfile.mkstemp(".json", "trace.", context.folder)
    os.close(handle)
    profiler.export_chrome_trace(path)
    return wire.Trace(path, timer.interruptions > interruptions, timer.new_shapes_since(shapes))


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
