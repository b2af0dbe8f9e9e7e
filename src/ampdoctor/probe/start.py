"""Sets the probe up at interpreter start, and attaches it when the script imports torch."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

from . import variables
from .imports import when_imported

_on_step: list[Callable[[], None]] = []


def start(plan_text: str) -> None:
    """The plan is JSON, or the path of a file that holds it."""
    if not plan_text.startswith("{"):
        with open(plan_text, encoding="utf-8") as file:
            _prepare_measuring(json.load(file))
    elif recipe := json.loads(plan_text).get("recipe"):
        if recipe["unset"]:
            variables.watch(recipe["unset"])
        when_imported("torch", lambda _: _apply(recipe))


def mark_step() -> None:
    for callback in _on_step:
        callback()


def _apply(recipe: dict[str, Any]) -> None:
    from .applying import apply_recipe

    apply_recipe(recipe)
    with contextlib.suppress(KeyError, OSError):
        os.remove(recipe["unapplied_mark"])


def _prepare_measuring(plan: dict[str, Any]) -> None:
    from . import guard
    from .clocks import Clocks
    from .status import Status

    status = Status(plan["folder"])
    clocks = Clocks()
    clocks.install()
    guard.install(plan)
    variables.watch(plan["unset"])

    def attach(_: object) -> None:
        from .loop import Loop

        loop = Loop(plan, clocks, status)
        _on_step.append(loop.mark_step)

    when_imported("torch", attach)
