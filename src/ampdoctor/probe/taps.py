"""Lets an order look at model calls and losses for a few steps."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import torch

from .models import Model, named_modules, unwrapped
from .patching import Function

if TYPE_CHECKING:
    from .job import Job
    from .loop import Loop


class Tap:
    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        return call

    def after_backward(self, losses: list[torch.Tensor]) -> None: ...


def tapped(loop: Loop, tap: Tap, steps: int, nested: Function | None = None) -> Generator[None, None, None]:
    loop.tap, loop.job.nested = tap, nested
    for _ in range(steps):
        yield
    loop.tap, loop.job.nested = None, None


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
