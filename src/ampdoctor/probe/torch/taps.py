"""Lets an order look at model calls and losses for a few steps."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..core.patching import Function
from ..core.timing import BlockTimer
from ..core.user_timers import UserTimerLog
from ..wire import Steps
from .job import Job
from .models import Model, named_modules, unwrapped
from .runner import SettingRunner


class Tap:
    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        return call

    def after_backward(self, losses: list[torch.Tensor]) -> None: ...


@dataclass
class StepContext:
    """What an order may reach."""

    runner: SettingRunner
    timer: BlockTimer
    user_timers: UserTimerLog
    folder: str
    tap: Tap | None = None

    @property
    def job(self) -> Job:
        return self.runner.job

    def tapped_step(self, tap: Tap, nested: Function | None = None) -> Steps[None]:
        self.tap, self.runner.nested = tap, nested
        yield
        self.tap, self.runner.nested = None, None


def module_paths(job: Job) -> dict[int, str]:
    """By id. Where there are several models, a path begins with its model's attribute or class."""
    models = job.registry.models()
    paths = {}
    for model in models:
        module = model.reference()
        if module is not None:
            prefix = model.path or (model.name if len(models) > 1 else None)
            paths.update({id(part): f"{prefix}.{path}" if prefix else path for path, part in named_modules(module)})
            paths[id(module)] = paths[id(unwrapped(module))] = model.path or model.name
    return paths
