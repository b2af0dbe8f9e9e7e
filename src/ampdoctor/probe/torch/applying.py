"""Runs the real job under a recipe: no measuring and no file guard."""

from __future__ import annotations

from typing import Any

import torch

from ..core.notices import suits, tell
from ..wire import RecipePlan, Setting
from . import devices, hooks
from .models import Model
from .runner import Listener, SettingRunner

_applied: list[SettingRunner] = []


class _Notices(Listener):
    """Says where the recipe does not suit the job.

    It looks at the device on the first model call, since asking earlier would start CUDA before a fork.
    """

    def __init__(self, recipe: RecipePlan) -> None:
        self.runner = SettingRunner(self, measuring=False, thread=recipe.thread)
        self._recipe: RecipePlan | None = recipe
        self._told: set[str] = set()

    def stepped_aside(self, name: str, reason: str) -> None:
        if name not in self._told:
            self._told.add(name)
            tell(f"{name} steps aside, since {reason}. The job goes on as written there, without that gain.")

    def before_model(self, model: Model, module: torch.nn.Module, inputs: Any) -> None:
        recipe, self._recipe = self._recipe, None
        if recipe is None:
            return
        if not suits(recipe, devices.describe(self.runner.job.device, self.runner.job.device_index)):
            self.runner.switch(Setting())


def apply_recipe(recipe: RecipePlan) -> None:
    """A second recipe replaces the first."""
    withdraw_recipe()
    runner = _Notices(recipe).runner
    _applied.append(runner)
    hooks.install(runner, late=True)
    runner.switch(recipe.setting)


def withdraw_recipe() -> None:
    if _applied:
        _applied[0].switch(Setting())
        _applied.pop().job.patches.close()
