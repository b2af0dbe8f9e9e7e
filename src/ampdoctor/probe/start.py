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
from .core.frames import is_imported_by_user
from .core.imports import remedy_module, when_imported
from .core.notices import tell

if TYPE_CHECKING:
    from .core.adapter import Adapter, Surroundings
    from .core.library import Library

# Each has a folder beside this file, under the name by which scripts import it.
FRAMEWORKS = ("torch", "jax", "tensorflow", "mxnet")
LIBRARIES = {"keras": "keras", "apex": "apex.amp"}  # by folder: the module that scripts import

_attached: list[Adapter] = []


class Entry(Protocol):
    """What a folder's `entry` module holds. It leaves out what it does not cover."""

    def attach(self, measuring: wire.Measuring, surroundings: Surroundings) -> Adapter: ...

    def attach_library(self, measuring: wire.Measuring, surroundings: Surroundings) -> Library | None: ...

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
            tell(f"this process runs WITHOUT ampdoctor: {error}.")


def mark_step() -> None:
    # Of several frameworks, the first to reach a boundary leads.
    for adapter in sorted(_attached, key=lambda each: -each.user_timers.calls):
        adapter.mark_step()


def _entry(folder: str) -> Entry:
    module: Entry = importlib.import_module(f"{__package__}.{folder}.entry")
    return module


def _prepare_remedies(setting: wire.Setting | None) -> None:
    for use in setting.remedies if setting else ():
        remedy_module(use.name, "spec").SPEC.at_start()


def _prepare_real_job(plan: wire.RecipePlan | wire.WatchPlan) -> None:
    covered = plan.framework if isinstance(plan, wire.RecipePlan) else "torch"

    def apply(_: object) -> None:
        entry = _entry(covered)
        entry.watch(plan) if isinstance(plan, wire.WatchPlan) else entry.apply_recipe(plan)
        if plan.unapplied_mark:
            with contextlib.suppress(OSError):
                os.remove(plan.unapplied_mark)

    def disclaim(framework: str, _: object) -> None:
        if not is_imported_by_user():
            return
        if isinstance(plan, wire.WatchPlan):
            tell(f"watch covers PyTorch, and not this script's {framework} code. `ampdoctor run` examines that.")
        elif covered == "torch" and covered not in sys.modules:
            tell(f"this recipe is for PyTorch, and leaves {framework} code as it is. `ampdoctor tune` makes its own.")

    if isinstance(plan, wire.RecipePlan) and plan.unset:
        variables.watch(plan.unset)
    _prepare_remedies(plan.setting if isinstance(plan, wire.RecipePlan) else None)
    when_imported(covered, apply)
    for other in {*FRAMEWORKS, "keras"} - {covered}:
        when_imported(other, partial(disclaim, other))


def _prepare_measuring(plan: wire.MeasuringPlan) -> None:
    from .core import guard, options, sources, start_up
    from .core.adapter import Surroundings
    from .core.clocks import Clocks
    from .core.status import StatusFile

    start_up.hurry()
    measuring = plan.measuring
    status = StatusFile(plan.folder, measuring.follows_memory)
    surroundings = Surroundings(plan.folder, Clocks(), plan.socket, status, _attached)
    surroundings.clocks.install()
    guard.install(plan.guarding, plan.folder)
    variables.watch(plan.unset)
    options.watch()
    if plan.sources:
        sources.install(plan.sources)
    _prepare_remedies(measuring.setting)

    def attach(framework: str, _: object) -> None:
        _entry(framework).attach(measuring, surroundings)

    def attach_library(folder: str, _: object) -> None:
        if library := _entry(folder).attach_library(measuring, surroundings):
            surroundings.libraries.append(library)

    for framework in [measuring.framework] if measuring.framework else FRAMEWORKS:
        when_imported(framework, partial(attach, framework))
    for folder, module in LIBRARIES.items():
        when_imported(module, partial(attach_library, folder))
