"""Runs the real job under a recipe: no measuring and no file guard."""

from __future__ import annotations

import sys
from typing import Any

import torch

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
        self.runner = SettingRunner(self, measuring=False)
        self._recipe: RecipePlan | None = recipe
        self._told: set[str] = set()

    def stepped_aside(self, name: str, reason: str) -> None:
        if name not in self._told:
            self._told.add(name)
            _tell(f"{name} steps aside, since {reason}. The job goes on as written there, without that gain.")

    def before_model(self, model: Model, module: torch.nn.Module, inputs: Any) -> None:
        recipe, self._recipe = self._recipe, None
        if recipe is None:
            return
        device = devices.describe(self.runner.job.device, self.runner.job.device_index)
        is_gpu = device.kind in ("cuda", "rocm")
        name, tuned_on = device.name if is_gpu else device.kind, recipe.device_name
        lacks_bf16 = device.kind == "cuda" and recipe.setting.precision == "bf16" and (device.capability or ()) < (8, 0)
        if (recipe.device_kind and device.kind != recipe.device_kind) or lacks_bf16:
            _tell(f"the recipe was tuned on {tuned_on} and does not suit {name}. Running the script as written.")
            self.runner.switch(Setting())
        elif is_gpu and tuned_on and name != tuned_on:
            _tell(f"the recipe was tuned on {tuned_on}, and may gain less on {name}. Run `ampdoctor tune` here.")


def _tell(message: str) -> None:
    print(f"ampdoctor: {message}", file=sys.stderr, flush=True)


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
