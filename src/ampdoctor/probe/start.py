"""Sets the probe up at interpreter start, and attaches an adapter when the script imports its framework."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Protocol

from . import codec, wire
from .core import variables
from .core.imports import when_imported

if TYPE_CHECKING:
    from .core.adapter import Adapter, Surroundings

# Each has a folder beside this file, under the name by which scripts import it.
FRAMEWORKS = ("torch",)

_attached: list[Adapter] = []


class Entry(Protocol):
    """What an adapter's `entry` module holds."""

    def attach(self, measuring: wire.Measuring, surroundings: Surroundings) -> Adapter: ...

    def apply_recipe(self, recipe: wire.RecipePlan) -> None: ...

    def watch(self, plan: wire.WatchPlan) -> None: ...


def start(plan_text: str) -> None:
    """`plan_text` is the path of a plan for measuring, a plan for a real job itself, or [] for neither."""
    if not plan_text.startswith("["):
        with open(plan_text, "rb") as file:
            _prepare_measuring(codec.decode(file.read()))
    elif plan_text != "[]":
        try:
            _prepare_real_job(codec.decode(plan_text))
        except codec.OtherVersion as error:
            print(f"ampdoctor: this process runs WITHOUT ampdoctor: {error}.", file=sys.stderr, flush=True)


def mark_step() -> None:
    for adapter in _attached:
        adapter.mark_step()


def _entry(framework: str) -> Entry:
    module: Entry = importlib.import_module(f"{__package__}.{framework}.entry")
    return module


def _prepare_real_job(plan: wire.RecipePlan | wire.WatchPlan) -> None:
    def apply(framework: str, _: object) -> None:
        entry = _entry(framework)
        entry.watch(plan) if isinstance(plan, wire.WatchPlan) else entry.apply_recipe(plan)
        if plan.unapplied_mark:
            with contextlib.suppress(OSError):
                os.remove(plan.unapplied_mark)

    if isinstance(plan, wire.RecipePlan) and plan.unset:
        variables.watch(plan.unset)
    for framework in FRAMEWORKS:
        when_imported(framework, partial(apply, framework))


def _prepare_measuring(plan: wire.MeasuringPlan) -> None:
    from .core import guard, options, sources, start_up
    from .core.adapter import Surroundings
    from .core.clocks import Clocks
    from .core.status import StatusFile

    start_up.hurry()
    surroundings = Surroundings(plan.folder, Clocks(), plan.socket, StatusFile(plan.folder))
    surroundings.clocks.install()
    guard.install(plan.guarding, plan.folder)
    variables.watch(plan.unset)
    options.watch()
    if plan.sources:
        sources.install(plan.sources)

    def attach(framework: str, _: object) -> None:
        _attached.append(_entry(framework).attach(plan.measuring, surroundings))

    for framework in FRAMEWORKS:
        when_imported(framework, partial(attach, framework))
