"""Lets an order look at model calls and losses for a few steps."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import torch

from .models import Model, named_modules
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
    loop.tap = loop.job.nested = None


def module_paths(job: Job) -> dict[int, str]:
    """By id. Where there are several models, a path begins with its model's class."""
    modules = job.registry.modules()
    paths = {}
    for module in modules:
        parts = named_modules(module)
        name = type(parts[0][1]).__name__
        for path, part in parts:
            paths[id(part)] = (f"{name}.{path}" if len(modules) > 1 else path) if path else name
        paths[id(module)] = name
    return paths
