"""Sets the probe up at interpreter start, and attaches it when the script imports torch."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any

from .imports import when_imported

_on_step: list[Callable[[], None]] = []


def start(plan_path: str) -> None:
    with open(plan_path, encoding="utf-8") as file:
        plan = json.load(file)
    if "recipe" in plan:
        when_imported("torch", lambda _: _apply(plan["recipe"]))
    else:
        _prepare_measuring(plan, os.path.dirname(plan_path))


def mark_step() -> None:
    for callback in _on_step:
        callback()


def _apply(recipe: dict[str, Any]) -> None:
    from .applying import apply_recipe

    apply_recipe(recipe)


def _prepare_measuring(plan: dict[str, Any], folder: str) -> None:
    from . import guard
    from .clocks import Clocks
    from .status import Status

    status = Status(folder)
    clocks = Clocks()
    guard.install(folder, plan["scratch"])

    def attach(_: object) -> None:
        from .loop import Loop

        loop = Loop(plan, clocks, status)
        _on_step.append(loop.mark_step)

    when_imported("torch", attach)
